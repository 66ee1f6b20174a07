// Partitions one block of scratch memory into arrays. With a null block, it only computes the size.
#pragma once

#include "core/lanes.h"

#ifdef __SANITIZE_ADDRESS__
#include <sanitizer/asan_interface.h>
#endif

namespace prae {

class Arena {
 public:
  static constexpr u64 kAlignment = 128;

  PRAE_INLINE explicit Arena(void* block) : start_(reinterpret_cast<u64>(block)) {}

  template <class T>
  PRAE_INLINE T* allocate(i64 count) {
    const u64 address = (start_ + used_ + kAlignment - 1) / kAlignment * kAlignment;
    used_ = address - start_ + count * sizeof(T);
#ifdef __SANITIZE_ADDRESS__  // A gap after each array, so that AddressSanitizer detects an overrun.
    if (start_) {
      __asan_unpoison_memory_region(reinterpret_cast<T*>(address), count * sizeof(T));
      __asan_poison_memory_region(reinterpret_cast<T*>(address) + count, kAlignment);
    }
    used_ += kAlignment;
#endif
    return reinterpret_cast<T*>(address);
  }

  // Includes padding for a block of any alignment.
  PRAE_INLINE u64 get_required_bytes() const { return used_ + kAlignment; }

 private:
  u64 start_, used_ = 0;
};

}  // namespace prae
