// Running a function on each image of a batch, with scratch memory that outlives the call.
#pragma once

#include <functional>
#include <memory>

#include "core/arena.h"

namespace prae::cpu {

// Never shrinks: page faults on new memory would cost more than the computation.
class Scratch {
 public:
  // Lays out `Arrays(arena, arguments...)` in the buffer, overwriting its previous contents.
  template <class Arrays, class... Arguments>
  Arrays allocate(const Arguments&... arguments) {
    Arena measure(nullptr);
    static_cast<void>(Arrays(measure, arguments...));
    if (measure.get_required_bytes() > bytes_) {
      memory_.reset(new char[measure.get_required_bytes()]);
      bytes_ = measure.get_required_bytes();
    }
    Arena arena(memory_.get());
    return Arrays(arena, arguments...);
  }

 private:
  std::unique_ptr<char[]> memory_;
  u64 bytes_ = 0;
};

// `second` is sized by the candidate count of step 1.
struct ScratchBuffers {
  Scratch first, second;
};

void for_each_image(int batch, int threads, const std::function<void(int, ScratchBuffers&)>& work);

}  // namespace prae::cpu
