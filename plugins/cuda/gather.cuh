// The end of step 1, a block for each image: collect the tiles' keys and cut at `max_candidates`.
#pragma once

#include "cuda/block.cuh"

namespace prae::cuda {

// Calls `use` with the key's anchor, whichever type the head has.
template <class Use>
PRAE_DEVICE auto with_anchor(const Head& head, u64 key, const Use& use) {
  const int image = image_index(), anchor = get_anchor_index(head, key);
  return head.half ? use(find_anchor<Half>(head, image, anchor))
                   : use(find_anchor<float>(head, image, anchor));
}

struct Keys {
  const u64* at;
  int size;
};

// Calls `visit(n, key)` for each of the image's keys, evenly over the threads; returns how many.
template <class Visit>
PRAE_DEVICE int for_each_tile_key(const ClusterArguments& arguments, int* starts,
                                  const Visit& visit) {
  int visited_count = 0;
  for (int base = 0; base < arguments.tile_count; base += block_size()) {
    const i64 first = i64(image_index()) * arguments.tile_count + base;
    const int tiles = minimum(arguments.tile_count - base, block_size());
    const int key_count =
        thread_index() < tiles ? arguments.summaries[first + thread_index()].candidates : 0;
    const Sums sums = block_scan(minimum(key_count, arguments.tile_capacity));
    starts[thread_index()] = sums.before;
    __syncthreads();
    for (int n = thread_index(); n < sums.total; n += block_size()) {
      int tile = 0;
      for (int step = block_size() / 2; step; step /= 2)
        tile += starts[tile + step] <= n ? step : 0;
      visit(visited_count + n,
            arguments.tile_keys[(first + tile) * arguments.tile_capacity + n - starts[tile]]);
    }
    visited_count += sums.total;
  }
  __syncthreads();
  return visited_count;
}

PRAE_DEVICE Keys choose_keys(const ClusterArguments& arguments) {
  __shared__ int starts[kMaxThreads];
  const int max_candidates = arguments.problem.max_candidates,
            capacity = kListCapacityFactor * max_candidates;
  u64* const listed = arguments.listed_keys + i64(image_index()) * capacity;
  const int size = for_each_tile_key(arguments, starts, [&](int n, u64 key) {
    if (n < capacity) listed[n] = key;
  });
  if (size <= max_candidates) return {listed, size};
  // The cut reads the keys several times, which is faster from the list if they all fit.
  const auto for_each_key = [&](const auto& visit) {
    if (size > capacity) for_each_tile_key(arguments, starts, [&](int, u64 key) { visit(key); });
    for (int n = thread_index(); size <= capacity && n < size; n += block_size()) visit(listed[n]);
  };
  u64* const chosen = arguments.chosen_keys + i64(image_index()) * max_candidates;
  select_largest(max_candidates, for_each_key, chosen);
  return {chosen, max_candidates};
}

// The candidates of all tiles, before the cut. A key's position has 32 bits, so the count fits.
struct ImageSummary {
  u32 candidates;
  int faults;
};

// If the image has at most `single_block_limit` candidates, `key_indices` receives their indices in
// its `tile_keys`. `summary` is in shared memory.
PRAE_DEVICE void sum_tiles(const ClusterArguments& arguments, ImageSummary& summary,
                           int* key_indices) {
  const TileSummary* const summaries =
      arguments.summaries + i64(image_index()) * arguments.tile_count;
  PRAE_NO_UNROLL
  for (int tile = thread_index(); tile < arguments.tile_count; tile += block_size()) {
    const auto [count, faults] = summaries[tile];
    if (faults) atomicOr(&summary.faults, faults);
    if (count == 0) continue;
    const u32 start = atomicAdd(&summary.candidates, u32(count));
    if (start + count > u32(arguments.single_block_limit)) continue;
    for (int n = 0; n < count; ++n) key_indices[start + n] = tile * arguments.tile_capacity + n;
  }
  __syncthreads();
}

// Writes the count before the cut, and the faults. The last warp does it: it has the least work.
PRAE_DEVICE void write_summary(const ClusterArguments& arguments, const ImageSummary& summary,
                               const Keys& chosen) {
  if (thread_index() < block_size() - kWarp) return;
  const ClusterProblem& problem = arguments.problem;
  const Head& head = problem.head;
  const int image = image_index(), lane = thread_index() % kWarp;
  if (lane == 0) problem.out.candidates[image] = int(minimum(summary.candidates, 0x7fffffffu));
  if (!problem.out.faults) return;
  bool too_wide = false;
  PRAE_NO_UNROLL
  for (int n = lane; head.labels && n < chosen.size; n += kWarp) {
    too_wide |= is_label_too_wide(head, chosen.at[n]);
  }
  const int faults =
      summary.faults | (__ballot_sync(kWholeWarp, too_wide) ? kFaultLabelTooWide : 0);
  if (lane > 0) return;
  const bool negative = head.half ? has_negative_background<Half>(head, image)
                                  : has_negative_background<float>(head, image);
  problem.out.faults[image] = faults | (negative ? kFaultNotProbabilities : 0);
}

template <class Geometry>
PRAE_DEVICE typename Geometry::Box load_box(const ClusterArguments& arguments, u64 key) {
  const Head& head = arguments.problem.head;
  if constexpr (!Geometry::kIsOriented) {
    if (head.per_class_boxes) {
      return with_anchor(
          head, key, [&](const auto& anchor) { return anchor.box_of_class(get_class(head, key)); });
    }
  }
  return get_anchor_box<Geometry>(arguments, key);
}

template <class Geometry>
PRAE_DEVICE void store_candidate(const Candidates<Geometry>& candidates, int slot, u64 key,
                                 const typename Geometry::Box& box, int group) {
  candidates.keys[slot] = key, candidates.boxes[slot] = box;
  candidates.groups[slot] = group, candidates.scores[slot] = get_score(key);
}

}  // namespace prae::cuda
