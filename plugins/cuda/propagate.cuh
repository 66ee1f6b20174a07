// Steps 2 to 4 for one candidate, by a team of lanes. `for_each_neighbor(visit)` calls
// `visit(slot)` for this lane's share of the candidates that may overlap it.
//
// IoUs are recomputed rather than stored, and scores are never sorted: a key gives the selection
// order, and a detection's row is the number of detections that outrank it.
#pragma once

#include "core/messages.h"
#include "cuda/gather.cuh"

namespace prae::cuda {

constexpr float kNotReported = -1.f;

// The two score arrays alternate. After the last iteration, scores are in `detection_slots` order.
template <class Geometry>
PRAE_DEVICE float* get_input_scores(const Candidates<Geometry>& candidates, int iteration) {
  return iteration % 2 ? candidates.next_scores : candidates.scores;
}

// Tests this many slots at a time, so that their loads overlap.
constexpr int kPairsInFlight = 4;

// Sets bit n if the slot `first + n * step` is below `end`, and may be a neighbor of `slot`.
template <class Geometry>
PRAE_DEVICE u32 test_pairs(const Candidates<Geometry>& candidates,
                           const typename Geometry::Filter& filter, int slot,
                           const typename Geometry::Box& box, int group, int first, int step,
                           int end) {
  u32 mask = 0;
  PRAE_UNROLL
  for (int n = 0; n < kPairsInFlight; ++n) {
    const int other = first + n * step < end ? first + n * step : slot;
    const auto other_box = candidates.boxes[other];
    const bool same_group = candidates.groups[other] == group;
    mask |= u32(filter.may_overlap(box, other_box) & same_group & (other != slot)) << n;
  }
  return mask;
}

// Step 2: one iteration of Algorithm 1. The last returns the output score if the candidate is a
// detection; all else returns kNotReported.
template <class Geometry, class ForEachNeighbor>
PRAE_DEVICE float update_score(const ClusterArguments& arguments,
                               const Candidates<Geometry>& candidates, const Thresholds& thresholds,
                               const IterationParameters& parameters, const Team& team, int slot,
                               bool active, const ForEachNeighbor& for_each_neighbor) {
  const ClusterProblem& problem = arguments.problem;
  const float* const scores = get_input_scores(candidates, parameters.iteration);
  const auto get_suppressor = [&](int iteration) -> u64& {
    const i64 row = i64(image_index()) * problem.iterations + iteration;
    return arguments.suppressors[row * problem.max_candidates + slot];
  };
  const RankedScore<float, u64> self{scores[slot], candidates.keys[slot]};
  const auto box = candidates.boxes[slot];
  MessageAccumulator<float, u64> messages;
  if (active) {
    for_each_neighbor([&](int other) {
      messages.accumulate(parameters, self, {scores[other], candidates.keys[other]},
                          iou(box, candidates.boxes[other]), get_suppressor);
    });
  }
  team.merge(messages);
  if (!active) return kNotReported;
  const float score = messages.get_updated_score(parameters, self.score);
  float* const output_scores = get_input_scores(candidates, parameters.iteration + 1);
  if (parameters.iteration + 1 < problem.iterations) {
    if (team.lane() > 0) return kNotReported;
    if (arguments.suppressors)
      get_suppressor(parameters.iteration) = messages.suppressor.precedence;
    output_scores[slot] = score;
    return kNotReported;
  }
  const float capped = cap_score(problem, score, self.precedence);
  if (!is_reported(problem, thresholds, capped, self.precedence)) return kNotReported;
  if (team.lane() == 0) {
    const int detection = atomicAdd(candidates.detection_count, 1);
    candidates.detection_slots[detection] = slot, output_scores[detection] = capped;
  }
  return capped;
}

// How many detections outrank `self`, or at least `max_detections` if it gets no row. Each lane
// loads kInFlight scores at a time.
template <int kInFlight, class Geometry>
PRAE_DEVICE int compute_rank(const ClusterProblem& problem, const Candidates<Geometry>& candidates,
                             const Team& team, const RankedScore<float, u64>& self, bool active) {
  const float* const scores = get_input_scores(candidates, problem.iterations);
  const int count = *candidates.detection_count;
  int rank = active ? 0 : problem.max_detections;
  PRAE_NO_UNROLL
  for (int base = 0; base < count && __ballot_sync(kWholeWarp, rank < problem.max_detections);
       base += kInFlight * team.width()) {
    struct Counter {
      int value = 0;
      PRAE_DEVICE void merge(const Counter& other) { value += other.value; }
    } higher;
    PRAE_UNROLL
    for (int n = 0; n < kInFlight; ++n) {
      const int index = base + n * team.width() + team.lane(), other = minimum(index, count - 1);
      const u64 key =
          scores[other] == self.score ? candidates.keys[candidates.detection_slots[other]] : 0;
      higher.value += RankedScore<float, u64>{scores[other], key}.outranks(self) & (index < count);
    }
    team.merge(higher);
    rank += higher.value;
  }
  return rank;
}

// Steps 3 and 4: the box vote, and the output row.
template <int kInFlight, class Geometry, class ForEachNeighbor>
PRAE_DEVICE void write_detection(const ClusterProblem& problem,
                                 const Candidates<Geometry>& candidates, const Team& team, int slot,
                                 float score, bool active,
                                 const ForEachNeighbor& for_each_neighbor) {
  const Head& head = problem.head;
  const u64 key = candidates.keys[slot];
  const auto box = candidates.boxes[slot];
  const int rank = compute_rank<kInFlight>(problem, candidates, team, {score, key}, active);
  active = rank < problem.max_detections;
  if (!__ballot_sync(kWholeWarp, active)) return;

  typename Geometry::Vote vote;
  Support support;
  if (active && (problem.vote_threshold < 1 || problem.describes_clusters)) {
    for_each_neighbor([&](int other) {
      const u64 other_key = candidates.keys[other];
      const auto other_box = candidates.boxes[other];
      if (other_key > key) return;
      const float overlap = iou(box, other_box);
      if (overlap > problem.vote_threshold) {
        vote.add(box, get_score(key), other_box, get_score(other_key));
      }
      if (problem.describes_clusters && overlap > kSupportIou) {
        support.add(get_score(key), get_score(other_key), overlap);
      }
    });
  }
  team.merge(vote);
  if (problem.describes_clusters) team.merge(support);
  if (!active) return;
  const i64 row = i64(image_index()) * problem.max_detections + rank;
  float* const extras = problem.out.extras + row * problem.extras_width;
  if (team.lane() == 0) {
    if (problem.describes_clusters)
      support.write(extras + Geometry::kBoxExtras + head.num_extras, get_score(key));
    const auto voted_box = vote.result(box);
    write_box_extras(extras, voted_box);
    write_row(problem.out, row, get_hull(voted_box), score, get_class(head, key),
              get_anchor_index(head, key));
  }
  PRAE_NO_UNROLL
  for (int channel = team.lane(); channel < head.num_extras; channel += team.width()) {
    extras[channel] =
        with_anchor(head, key, [&](const auto& anchor) { return anchor.extra(channel); });
  }
}

}  // namespace prae::cuda
