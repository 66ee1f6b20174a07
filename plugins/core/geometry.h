// The geometry parameter of CP-Cluster: a box type, the filter that finds its neighbors, and its
// vote. The messages depend only on `iou`, which both box types have.
#pragma once

#include "core/messages.h"
#include "core/oriented.h"

namespace prae {

// `OverlapFilter` for ProbIoU. Its bounds only prune, and so may differ a little between devices.
class OrientedFilter {
 public:
  PRAE_INLINE OrientedFilter(const ClusterProblem& problem, float theta)
      : min_iou_(get_min_iou(problem, theta)),
        min_coefficient_(maximum(min_iou_ * (2 - min_iou_), kMinCoefficient) * 0.999f),
        max_distance_(-logf(min_coefficient_)) {}

  PRAE_INLINE float min_iou() const { return min_iou_; }

  // Each of the coefficient's two factors must exceed its minimum.
  PRAE_INLINE bool may_overlap(const OrientedBox& a, const OrientedBox& b) const {
    const GaussianPair<float> pair(a, b);
    return (pair.offset * 3.f <= pair.determinant() * max_distance_) &
           (pair.area_product > pair.determinant() * square(min_coefficient_));
  }

  // The bound that the smaller area must exceed, since c ≤ 2·√(A₁·A₂) / (A₁ + A₂).
  template <class F>
  PRAE_INLINE F get_min_area(F summed_areas) const {
    return summed_areas * (square(min_coefficient_) / 4);
  }

  // The last two bounds hold because the marginals along an axis have a coefficient no lower than
  // c. Theirs is √m · exp(−d² / (4·(σ₁² + σ₂²))), with m = 2·σ₁·σ₂ / (σ₁² + σ₂²).

  // An upright box that intersects that of each neighbor. From ln m ≤ m − 1 follows
  // d ≤ k·(σ₁ + σ₂), with k² = max(2·L, 4·L − 2) and L = −ln c.
  template <class F>
  PRAE_INLINE BoxOf<F> get_bounds(const OrientedBoxOf<F>& box) const {
    const float factor = sqrtf(maximum(2 * max_distance_, 4 * max_distance_ - 2));
    const F dx = box.area() > 0.f ? box.x_deviation() * factor + absolute(box.x) * 1e-6f : F{};
    const F dy = box.area() > 0.f ? box.y_deviation() * factor + absolute(box.y) * 1e-6f : F{};
    return {box.x - dx, box.y - dy, box.x + dx, box.y + dy};
  }

  // The maximum distances to a neighbor's center. For any σ₂, d² ≤ 2·σ₁²·(1 / c⁴ − 1).
  PRAE_INLINE Point get_max_center_distances(const OrientedBox& box) const {
    const float factor = sqrtf(2 / square(square(min_coefficient_)) - 2);
    return {box.x_deviation() * factor + absolute(box.x) * 1e-6f,
            box.y_deviation() * factor + absolute(box.y) * 1e-6f};
  }

 private:
  float min_iou_, min_coefficient_;
  float max_distance_;  // L, the Bhattacharyya distance.
};

// `Vote` on five values. A voter is first turned to within 45° of the box by quarter turns, each of
// which swaps its width and height.
struct OrientedVote {
  i64 weight = 0, x = 0, y = 0, width = 0, height = 0, angle = 0;

  PRAE_INLINE void add(const OrientedBox& own, float own_score, const OrientedBox& voter,
                       float voter_score) {
    const ReducedAngle<float> difference = reduce_angle(voter.angle - own.angle);
    const bool is_swapped = difference.quarter_turns & 1;
    const float fraction = voter_score / own_score * Vote::kOne;
    const float scale = fraction / maximum(own.width, own.height);
    weight += i64(fraction);
    x += i64((voter.x - own.x) * scale), y += i64((voter.y - own.y) * scale);
    width += i64(((is_swapped ? voter.height : voter.width) - own.width) * scale);
    height += i64(((is_swapped ? voter.width : voter.height) - own.height) * scale);
    angle += i64(difference.remainder * fraction);
  }

  PRAE_INLINE void merge(const OrientedVote& other) {
    weight += other.weight, x += other.x, y += other.y;
    width += other.width, height += other.height, angle += other.angle;
  }

  PRAE_INLINE OrientedBox result(const OrientedBox& own) const {
    if (weight == 0) return own;
    const float total = float(weight) + Vote::kOne, scale = maximum(own.width, own.height) / total;
    return make_oriented_box(own.x + float(x) * scale, own.y + float(y) * scale,
                             own.width + float(width) * scale, own.height + float(height) * scale,
                             own.angle + float(angle) / total);
  }
};

struct Upright {
  using Box = prae::Box;
  using Filter = OverlapFilter;
  using Vote = prae::Vote;
  static constexpr bool kIsOriented = false;
  static constexpr int kBoxExtras = 0;  // The values that `write_box_extras` writes.
};

struct Oriented {
  using Box = OrientedBox;
  using Filter = OrientedFilter;
  using Vote = OrientedVote;
  static constexpr bool kIsOriented = true;
  static constexpr int kBoxExtras = 5;
};

}  // namespace prae
