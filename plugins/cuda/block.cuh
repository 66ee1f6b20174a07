// Block-level and warp-level collectives. Every thread of the block must make each call.
#pragma once

#include "core/selection.h"
#include "cuda/arguments.h"

#define PRAE_DEVICE __device__ __forceinline__
#ifdef __CUDACC__
#define PRAE_UNROLL _Pragma("unroll")
#define PRAE_NO_UNROLL _Pragma("unroll 1")
#else
#define PRAE_UNROLL
#define PRAE_NO_UNROLL
#endif

namespace prae::cuda {

constexpr u32 kWholeWarp = ~0u;

PRAE_DEVICE int thread_index() { return int(threadIdx.x); }
PRAE_DEVICE int block_size() { return int(blockDim.x); }
PRAE_DEVICE int image_index() { return int(blockIdx.y); }
PRAE_DEVICE int grid_threads() { return int(gridDim.x * blockDim.x); }

// Programmatic dependent launch, from compute capability 9.0: the stream's next kernel is scheduled
// while this one runs. Each kernel must call this before it accesses global memory, and even if it
// has no work, so that its own completion implies its predecessor's.
PRAE_DEVICE void wait_for_previous_kernel() {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// The workspace's entry for the box of the key's anchor.
template <class Geometry>
PRAE_DEVICE typename Geometry::Box& get_anchor_box(const ClusterArguments& arguments, u64 key) {
  const Head& head = arguments.problem.head;
  const i64 index = i64(image_index()) * head.num_anchors + get_anchor_index(head, key);
  return static_cast<typename Geometry::Box*>(arguments.anchor_boxes)[index];
}

struct Sums {
  int before, total;
};

// The sum of `value` over this lane and the earlier ones.
PRAE_DEVICE int warp_scan(int value) {
  for (int step = 1; step < kWarp; step *= 2) {
    const int earlier = __shfl_up_sync(kWholeWarp, value, step);
    if (thread_index() % kWarp >= step) value += earlier;
  }
  return value;
}

// The sum of `value` over the earlier threads, and over all.
PRAE_DEVICE Sums block_scan(int value) {
  __shared__ int warp_sums[kWarp], warp_prefix_sums[kWarp];
  const int warp = thread_index() / kWarp, inclusive_sum = warp_scan(value);
  if (thread_index() % kWarp == kWarp - 1) warp_sums[warp] = inclusive_sum;
  __syncthreads();
  if (warp == 0) {
    const bool is_valid_warp = thread_index() < block_size() / kWarp;
    warp_prefix_sums[thread_index()] = warp_scan(is_valid_warp ? warp_sums[thread_index()] : 0);
  }
  __syncthreads();
  return {(warp ? warp_prefix_sums[warp - 1] : 0) + inclusive_sum - value,
          warp_prefix_sums[kWarp - 1]};
}

// Copies the `keep_count` largest of at least that many distinct keys, in any order. A radix
// select: `for_each_key(visit)` is called once for each byte needed to separate them from the rest.
template <class ForEachKey>
PRAE_DEVICE void select_largest(int keep_count, const ForEachKey& for_each_key, u64* kept) {
  constexpr int kDigits = 256;
  __shared__ int sizes[kDigits], digit, remaining_count, size;
  const int own_digit = kDigits - 1 - thread_index();
  u64 cutoff = 0, prefix_mask = 0;
  for (int shift = 56; keep_count > 0; shift -= 8) {
    if (own_digit >= 0) sizes[own_digit] = 0;
    __syncthreads();
    for_each_key([&](u64 key) {
      if ((key & prefix_mask) == cutoff) atomicAdd(&sizes[key >> shift & 0xff], 1);
    });
    __syncthreads();
    const int own_size = own_digit >= 0 ? sizes[own_digit] : 0;
    const int larger = block_scan(own_size).before;
    if (larger < keep_count && keep_count <= larger + own_size) {
      digit = own_digit;
      remaining_count = keep_count == larger + own_size ? 0 : keep_count - larger;
      size = 0;
    }
    __syncthreads();
    cutoff |= u64(digit) << shift;
    prefix_mask |= u64(0xff) << shift;
    keep_count = remaining_count;
  }
  for_each_key([&](u64 key) {
    if (key >= cutoff) kept[atomicAdd(&size, 1)] = key;
  });
  __syncthreads();
}

// The 2^shift consecutive lanes that share one item's work.
class Team {
 public:
  static constexpr int kWarpShift = 5;

  PRAE_DEVICE explicit Team(int shift = kWarpShift) : shift_(shift) {}

  // The widest teams, up to 2^max_shift lanes, of which `thread_count` threads form `item_count`.
  PRAE_DEVICE static Team fit_items(int item_count, int thread_count, int max_shift = kWarpShift) {
    const int shift = __clz(maximum(item_count, 1)) - __clz(thread_count);
    const bool fits = shift <= 0 || item_count << shift <= thread_count;
    return Team(maximum(minimum(shift - !fits, max_shift), 0));
  }

  PRAE_DEVICE int shift() const { return shift_; }
  PRAE_DEVICE int width() const { return 1 << shift_; }
  PRAE_DEVICE int lane() const { return thread_index() & (width() - 1); }

  // Distributes items over the grid, and calls `process(item, true)`. A warp's remaining lanes call
  // `process(0, false)`, to take part in its shuffles.
  template <class Process>
  PRAE_DEVICE void for_each_item(int item_count, const Process& process) const {
    const int thread = int(blockIdx.x) * block_size() + thread_index();
    const int first_of_warp = (thread & -kWarp) >> shift_;
    for (int base = 0; base + first_of_warp < item_count; base += grid_threads() >> shift_) {
      const int item = base + (thread >> shift_);
      process(item < item_count ? item : 0, item < item_count);
    }
  }

  // Merges every lane's `value` into every other's.
  template <class Value>
  PRAE_DEVICE void merge(Value& value) const {
    struct Words {
      int at[sizeof(Value) / sizeof(int)];
    };
    PRAE_NO_UNROLL
    for (int step = 1; step < width(); step *= 2) {
      Words words = bit_cast<Words>(value);
      for (int& word : words.at) word = __shfl_xor_sync(kWholeWarp, word, step);
      value.merge(bit_cast<Value>(words));
    }
  }

 private:
  int shift_;
};

// Writes the image's count and zeroes its unused rows, which may hold an earlier image's. The
// block's last threads go first, since they have the least other work.
PRAE_DEVICE void finalize_rows(const PaddedDetections& out, int detection_count, int max_detections,
                               int extras_width) {
  const int count = minimum(detection_count, max_detections);
  const i64 first_row = i64(image_index()) * max_detections + count;
  const int unused_rows = max_detections - count, thread = block_size() - 1 - thread_index();
  if (thread == 0) out.count[image_index()] = count;
  PRAE_NO_UNROLL
  for (int n = thread; n < unused_rows; n += block_size()) {
    write_row(out, first_row + n, {}, 0, 0, 0);
  }
  PRAE_NO_UNROLL
  for (int n = thread; n < unused_rows * extras_width; n += block_size()) {
    out.extras[first_row * extras_width + n] = 0;
  }
}

}  // namespace prae::cuda
