// The bodies of CP-Cluster's kernels, for either geometry.
//
// They run in the order: select, cluster, propagate for each iteration, report. Only the device
// knows the candidate count. Up to `single_block_limit`, `cluster` finishes the image, and the
// later kernels return immediately. Blocks never wait for each other.
#pragma once

#include "cuda/multi_block.cuh"
#include "cuda/select.cuh"
#include "cuda/single_block.cuh"

#define PRAE_KERNEL(name, max_threads, Arguments)           \
  extern "C" __global__ void __launch_bounds__(max_threads) \
      name(const __grid_constant__ Arguments arguments, [[maybe_unused]] int iteration)

namespace prae::cuda {

template <class T, class Geometry>
PRAE_DEVICE void run_select(const ClusterArguments& arguments) {
  __shared__ TileState state;
  wait_for_previous_kernel();
  Tile<T, Geometry>(arguments, state).select();
}

template <class Geometry>
PRAE_DEVICE void run_cluster(const ClusterArguments& arguments) {
  __shared__ u64 keys[kMaxBlockCandidates];
  __shared__ typename Geometry::Box boxes[kMaxBlockCandidates];
  __shared__ int key_indices[kMaxBlockCandidates], groups[kMaxBlockCandidates];
  __shared__ float scores[2][kMaxBlockCandidates];
  __shared__ int detection_slots[kMaxBlockCandidates], detection_count;
  __shared__ ImageSummary summary;
  __shared__ SpatialIndex index;
  const int thread = thread_index(), limit = arguments.single_block_limit;
  SpatialIndex& stored_index = arguments.indexes[image_index()];
  if (thread == 0) summary = {}, detection_count = 0;
  __syncthreads();
  wait_for_previous_kernel();
  sum_tiles(arguments, summary, key_indices);
  const bool has_key_indices = summary.candidates <= u32(limit);
  Keys chosen{keys, int(summary.candidates)};
  if (__builtin_expect(!has_key_indices, 0)) chosen = choose_keys(arguments);
  if (__builtin_expect(chosen.size > limit, 0)) {
    IndexBuilder<Geometry>(arguments, chosen, index)
        .build(get_workspace_candidates<Geometry>(arguments), stored_index);
  } else {
    const Candidates<Geometry> candidates{keys,      boxes,           groups,          scores[0],
                                          scores[1], detection_slots, &detection_count};
    if (thread < chosen.size) {
      const i64 first_key = i64(image_index()) * arguments.tile_count * arguments.tile_capacity;
      const u64 key = has_key_indices ? arguments.tile_keys[first_key + key_indices[thread]]
                                      : chosen.at[thread];
      store_candidate(candidates, thread, key, load_box<Geometry>(arguments, key),
                      get_group(arguments.problem, key));
    }
    if (thread == block_size() - 1) stored_index.candidate_count = 0;
    __syncthreads();
    cluster_in_block(arguments, candidates, chosen.size);
  }
  write_summary(arguments, summary, chosen);
}

template <class Geometry>
PRAE_DEVICE void run_propagate(const ClusterArguments& arguments, int iteration) {
  wait_for_previous_kernel();
  if (const int count = arguments.indexes[image_index()].candidate_count) {
    MultiBlockClusterer<Geometry>(arguments, count).propagate(iteration);
  }
}

template <class Geometry>
PRAE_DEVICE void run_report(const ClusterArguments& arguments) {
  wait_for_previous_kernel();
  if (const int count = arguments.indexes[image_index()].candidate_count) {
    MultiBlockClusterer<Geometry>(arguments, count).write_detections();
  }
}

}  // namespace prae::cuda
