// Steps 2 to 4 in one block's shared memory, for up to `single_block_limit` candidates.
//
// The time is that of the longest instruction chain. So each candidate keeps one team throughout,
// and each lane tests its pairs once and keeps the result as a bit mask.
#pragma once

#include "cuda/propagate.cuh"

namespace prae::cuda {

// Bit n stands for the slot `lane + n * width`.
template <class Geometry>
PRAE_DEVICE u64 find_neighbors(const Candidates<Geometry>& candidates, int count,
                               const typename Geometry::Filter& filter, const Team& team,
                               int slot) {
  const auto box = candidates.boxes[slot];
  const int group = candidates.groups[slot];
  u64 mask = 0;
  PRAE_NO_UNROLL
  for (int bit = 0; bit << team.shift() < count; bit += kPairsInFlight) {
    const int first = (bit << team.shift()) + team.lane();
    mask |= u64(test_pairs(candidates, filter, slot, box, group, first, team.width(), count))
            << bit;
  }
  return mask;
}

template <class Geometry>
PRAE_DEVICE void cluster_in_block(const ClusterArguments& arguments,
                                  const Candidates<Geometry>& candidates, int count) {
  const ClusterProblem& problem = arguments.problem;
  const Thresholds thresholds = get_thresholds(problem);
  const Team team = Team::fit_items(count, block_size(), arguments.max_team_shift);
  const bool active = thread_index() >> team.shift() < count;
  const bool warp_is_active = (thread_index() & -kWarp) >> team.shift() < count;
  const int slot = active ? thread_index() >> team.shift() : 0;
  // θ never decreases, so the first iteration's neighbors include those of all later steps.
  const u64 neighbors =
      active ? find_neighbors(candidates, count, typename Geometry::Filter(problem, thresholds.iou),
                              team, slot)
             : 0;
  const auto for_each_neighbor = [&](const auto& visit) {
    for (u64 mask = neighbors; mask; mask &= mask - 1) {
      visit(((__ffsll(mask) - 1) << team.shift()) + team.lane());
    }
  };
  float score = kNotReported;
  PRAE_NO_UNROLL
  for (int iteration = 0; iteration < problem.iterations; ++iteration) {
    if (warp_is_active) {
      score = update_score(arguments, candidates, thresholds,
                           IterationParameters(problem, thresholds.iou, iteration), team, slot,
                           active, for_each_neighbor);
    }
    __syncthreads();
  }
  if (__ballot_sync(kWholeWarp, score != kNotReported)) {
    write_detection<2>(problem, candidates, team, slot, score, score != kNotReported,
                       for_each_neighbor);
  }
  finalize_rows(problem.out, *candidates.detection_count, problem.max_detections,
                problem.extras_width);
}

}  // namespace prae::cuda
