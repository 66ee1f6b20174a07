// Steps 2 to 4 over the whole GPU, a launch for each step. Candidates are in the workspace, and the
// spatial index finds their neighbors.
#pragma once

#include "cuda/index.cuh"
#include "cuda/propagate.cuh"

namespace prae::cuda {

template <class Geometry>
PRAE_DEVICE Candidates<Geometry> get_workspace_candidates(const ClusterArguments& arguments) {
  const Candidates<AnyGeometry>& batch = arguments.candidates;
  const i64 first = i64(image_index()) * arguments.problem.max_candidates;
  return {batch.keys + first,
          static_cast<typename Geometry::Box*>(batch.boxes) + first,
          batch.groups + first,
          batch.scores + first,
          batch.next_scores + first,
          batch.detection_slots + first,
          &arguments.indexes[image_index()].detection_count};
}

template <class Geometry>
class MultiBlockClusterer {
 public:
  PRAE_DEVICE MultiBlockClusterer(const ClusterArguments& arguments, int candidate_count)
      : arguments_(arguments),
        problem_(arguments.problem),
        index_(arguments.indexes[image_index()]),
        candidates_(get_workspace_candidates<Geometry>(arguments)),
        candidate_count_(candidate_count) {}

  PRAE_DEVICE void propagate(int iteration) const {
    const Thresholds thresholds = get_thresholds(problem_);
    const IterationParameters parameters(problem_, thresholds.iou, iteration);
    const typename Geometry::Filter filter(problem_, parameters.theta);
    const Team team = Team::fit_items(candidate_count_, grid_threads());
    team.for_each_item(candidate_count_, [&](int slot, bool active) {
      update_score(arguments_, candidates_, thresholds, parameters, team, slot, active,
                   [&](const auto& visit) { for_each_neighbor(team, filter, slot, visit); });
    });
  }

  PRAE_DEVICE void write_detections() const {
    const int count = index_.detection_count;
    const float* const scores = get_input_scores(candidates_, problem_.iterations);
    const typename Geometry::Filter filter(problem_, problem_.vote_threshold);
    const Team team = Team::fit_items(count, grid_threads());
    team.for_each_item(count, [&](int detection, bool active) {
      const int slot = candidates_.detection_slots[detection];
      write_detection<8>(problem_, candidates_, team, slot, scores[detection], active,
                         [&](const auto& visit) { for_each_neighbor(team, filter, slot, visit); });
    });
    if (blockIdx.x + 1 == gridDim.x) {
      finalize_rows(problem_.out, count, problem_.max_detections, problem_.extras_width);
    }
  }

 private:
  template <class Visit>
  PRAE_DEVICE void for_each_neighbor(const Team& team, const typename Geometry::Filter& filter,
                                     int slot, const Visit& visit) const {
    const auto box = candidates_.boxes[slot];
    const int group = candidates_.groups[slot];
    const auto visit_range = [&](int begin, int end) {
      for (int first = begin + team.lane(); first < end; first += kPairsInFlight * team.width()) {
        u32 mask = test_pairs(candidates_, filter, slot, box, group, first, team.width(), end);
        for (; mask; mask &= mask - 1) visit(first + (__ffs(mask) - 1) * team.width());
      }
    };
    if (candidate_count_ <= arguments_.unsorted_limit) return visit_range(0, candidate_count_);
    for_each_range(index_, box, group, filter, visit_range);
  }

  const ClusterArguments& arguments_;
  const ClusterProblem& problem_;
  const SpatialIndex& index_;
  const Candidates<Geometry> candidates_;
  const int candidate_count_;
};

}  // namespace prae::cuda
