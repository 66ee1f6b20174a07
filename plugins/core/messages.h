// CP-Cluster's messages and the box vote.
// Equations are those of Shen et al., "Confidence Propagation Cluster", CVPR 2022.
//
// Neither depends on the order of the neighbors, so threads may accumulate them in any order.
#pragma once

#include "core/box.h"
#include "core/problem.h"

namespace prae {

// How a suppressor is selected. The presets' two iterations have fast paths with the same result.
enum class SuppressorRule {
  kEarliest,  // α = 1 in the first iteration, when scores still follow the selection order.
  kNearest,  // α = 0, where no suppressions are counted, so that only the suppressor's IoU matters.
  kByImpact,
};

// The constants of one iteration of Algorithm 1.
struct IterationParameters {
  int iteration;
  float theta, friend_threshold, alpha;
  int max_suppressions;
  SuppressorRule suppressor_rule = SuppressorRule::kByImpact;

  PRAE_INLINE IterationParameters(const ClusterProblem& problem, float first_theta, int iteration)
      : iteration(iteration),
        theta(first_theta),
        friend_threshold(problem.friend_threshold),
        alpha(problem.alphas[iteration]),
        max_suppressions(problem.max_suppressions) {
    for (int n = 0; n < iteration; ++n) theta += problem.iou_step;  // Line 9
    if (alpha == 1.f && iteration == 0) suppressor_rule = SuppressorRule::kEarliest;
    if (alpha == 0.f && problem.iterations <= max_suppressions)
      suppressor_rule = SuppressorRule::kNearest;
  }
};

// The context network's cluster features cover the later candidates above this IoU.
constexpr float kSupportIou = 0.5f;
constexpr int kSupportValues = 3;

// The IoU at or below which a pair has no message, vote or support.
PRAE_INLINE float get_min_iou(const ClusterProblem& problem, float theta) {
  return minimum(minimum(theta, problem.describes_clusters ? kSupportIou : 1.f),
                 minimum(problem.friend_threshold, problem.vote_threshold));
}

// Rejects, without a division, pairs whose IoU is too low for any message or vote.
class OverlapFilter {
 public:
  PRAE_INLINE OverlapFilter(const ClusterProblem& problem, float theta)
      : min_iou_(get_min_iou(problem, theta)),
        area_fraction_(min_iou_ / (1 + min_iou_) * 0.9999f) {}

  PRAE_INLINE float min_iou() const { return min_iou_; }

  // The bound that the intersection must exceed. The margins cover rounding, so no true pair is
  // lost.
  template <class F>
  PRAE_INLINE F get_min_intersection(F summed_areas) const {
    return maximum(summed_areas * area_fraction_ - 1e-30f, F{});
  }

  PRAE_INLINE bool may_overlap(const Box& a, const Box& b) const {
    const float bound = get_min_intersection(a.area() + b.area());
    return intersection(a, b) > bound;
  }

  // The maximum distances from the center of `box` to that of a box that passes the filter. They
  // are attained by a box that contains this one at its edge.
  PRAE_INLINE Point get_max_center_distances(const Box& box) const {
    const Point center = get_center(box);
    const float factor = (1.001f - min_iou_) / (2 * min_iou_);
    return {box.width() * factor + absolute(center.x) * 1e-6f,
            box.height() * factor + absolute(center.y) * 1e-6f};
  }

 private:
  float min_iou_, area_fraction_;
};

// A score with its tie-breaker. The larger precedence is earlier in the selection order; 0 means no
// box.
template <class F, class Precedence>
struct RankedScore {
  F score;
  Precedence precedence;

  PRAE_INLINE auto outranks(const RankedScore& other) const {
    return (score > other.score) | ((score == other.score) & (precedence > other.precedence));
  }
};

// Eq. 5, times P(i)·θ to avoid the divisions. For α of 0 or 1, rounding must not create ties.
template <class F>
PRAE_INLINE F compute_negative_impact(const IterationParameters& parameters, F own_score,
                                      F stronger_score, F overlap) {
  if (parameters.alpha == 1.f) return stronger_score;
  if (parameters.alpha == 0.f) return overlap;
  return parameters.alpha * stronger_score * parameters.theta +
         (1.f - parameters.alpha) * overlap * own_score;
}

// The condition on SUP in Eq. 6. `get_suppressor(n)` is the box's suppressor in iteration n.
template <class F, class Precedence, class GetSuppressor>
PRAE_INLINE auto may_suppress(const IterationParameters& parameters, Precedence neighbor,
                              const GetSuppressor& get_suppressor) {
  IntOf<F> suppression_count{};
  for (int n = 0; n < parameters.iteration; ++n)
    suppression_count = get_suppressor(n) == neighbor ? suppression_count + 1 : suppression_count;
  return suppression_count < parameters.max_suppressions;
}

// The messages that a box receives from its neighbors in one iteration.
template <class F, class Precedence>
struct MessageAccumulator {
  F friends{};      // Q
  F best_friend{};  // The highest score among the weaker friends.
  RankedScore<F, Precedence> suppressor{splat<F>(-1.f), {}};  // Its `score` is its negative impact.
  F suppressor_iou{};

  template <class GetSuppressor>
  PRAE_INLINE void accumulate(const IterationParameters& parameters,
                              const RankedScore<F, Precedence>& self,
                              const RankedScore<F, Precedence>& neighbor, F overlap,
                              const GetSuppressor& get_suppressor) {
    const auto stronger = parameters.suppressor_rule == SuppressorRule::kEarliest
                              ? neighbor.precedence > self.precedence
                              : neighbor.outranks(self);
    const auto is_friend = (stronger ? F{} : overlap) > parameters.friend_threshold;
    friends = is_friend ? friends + 1.f : friends;
    best_friend = maximum(is_friend ? neighbor.score : F{}, best_friend);

    const auto eligible = stronger & (overlap > parameters.theta);
    if (parameters.suppressor_rule == SuppressorRule::kEarliest) {
      set_suppressor(maximum(eligible ? neighbor.precedence : Precedence{}, suppressor.precedence),
                     neighbor.precedence, overlap);
    } else if (parameters.suppressor_rule == SuppressorRule::kNearest) {
      suppressor.score = maximum(eligible ? overlap : F{}, suppressor.score);
    } else {
      F impact = compute_negative_impact(parameters, self.score, neighbor.score, overlap);
      const F none = splat<F>(-2.f);
      if (parameters.iteration >= parameters.max_suppressions) {
        impact = may_suppress<F>(parameters, neighbor.precedence, get_suppressor) ? impact : none;
      }
      update_suppressor({eligible ? impact : none, neighbor.precedence}, overlap);
    }
  }

  PRAE_INLINE void merge(const MessageAccumulator& other) {
    friends += other.friends;
    best_friend = maximum(best_friend, other.best_friend);
    update_suppressor(other.suppressor, other.suppressor_iou);
  }

  // Line 7. The negative message (Eq. 6) acts on the score that the positive one has raised.
  PRAE_INLINE F get_updated_score(const IterationParameters& parameters, F score) const {
    const F positive = friends / (friends + 1.f) * (1.f - score) * best_friend;  // Eq. 4
    const F overlap = parameters.suppressor_rule == SuppressorRule::kNearest
                          ? maximum(suppressor.score, F{})
                          : suppressor_iou;
    return (score + positive) * maximum(1.f - overlap, F{});
  }

 private:
  // The arg max of Eq. 6. Using `alternative.outranks` would lengthen the dependency chain between
  // calls.
  PRAE_INLINE void update_suppressor(const RankedScore<F, Precedence>& alternative, F overlap) {
    const F impact = maximum(alternative.score, suppressor.score);
    const Precedence winner =
        maximum(alternative.score == impact ? alternative.precedence : Precedence{},
                suppressor.score == impact ? suppressor.precedence : Precedence{});
    suppressor.score = impact;
    set_suppressor(winner, alternative.precedence, overlap);
  }

  PRAE_INLINE void set_suppressor(Precedence winner, Precedence alternative, F other_overlap) {
    suppressor.precedence = winner;
    suppressor_iou = winner == alternative ? other_overlap : suppressor_iou;
  }
};

// The score-weighted mean of a box and its voters. Sums are in fixed point, where addition is
// associative; offsets relative to the box are small, since voters overlap it and score no higher.
struct Vote {
  i64 weight = 0, x1 = 0, y1 = 0, x2 = 0, y2 = 0;

  PRAE_INLINE void add(const Box& own, float own_score, const Box& voter, float voter_score) {
    const float fraction = voter_score / own_score * kOne;
    const float scale = fraction / maximum(own.width(), own.height());
    weight += i64(fraction);
    x1 += i64((voter.x1 - own.x1) * scale), y1 += i64((voter.y1 - own.y1) * scale);
    x2 += i64((voter.x2 - own.x2) * scale), y2 += i64((voter.y2 - own.y2) * scale);
  }

  PRAE_INLINE void merge(const Vote& other) {
    weight += other.weight;
    x1 += other.x1, y1 += other.y1, x2 += other.x2, y2 += other.y2;
  }

  PRAE_INLINE Box result(const Box& own) const {
    if (weight == 0) return own;
    const float scale = maximum(own.width(), own.height()) / (float(weight) + kOne);
    return {own.x1 + float(x1) * scale, own.y1 + float(y1) * scale, own.x2 + float(x2) * scale,
            own.y2 + float(y2) * scale};
  }

  static constexpr float kOne = 0x1p30f;
};

// In fixed point and relative to the box's own score, as the vote is.
struct Support {
  i64 weight = 0, weighted_distance = 0;

  PRAE_INLINE void add(float own_score, float other_score, float overlap) {
    const float fraction = other_score / own_score * Vote::kOne;
    weight += i64(fraction), weighted_distance += i64(fraction * (1.f - overlap));
  }

  PRAE_INLINE void merge(const Support& other) {
    weight += other.weight, weighted_distance += other.weighted_distance;
  }

  // The detector's own score; the others' summed scores over it; the weighted mean of 1 − IoU.
  PRAE_INLINE void write(float* values, float own_score) const {
    values[0] = own_score, values[1] = float(weight) / Vote::kOne;
    values[2] = float(weighted_distance) / (float(weight) + Vote::kOne);
  }
};

}  // namespace prae
