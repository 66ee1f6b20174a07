// Oriented boxes and their overlap: ProbIoU, from Murrugarra-Llerena et al., "Gaussian Bounding
// Boxes and Probabilistic Intersection-over-Union for Object Detection", 2021.
#pragma once

#include "core/box.h"

namespace prae {

// Within these bounds, no product of four sides overflows or underflows.
constexpr float kMinSide = 1e-6f, kMaxMagnitude = 1e9f;
// Boxes with a lower Bhattacharyya coefficient do not overlap.
constexpr float kMinCoefficient = 1e-7f;

// `angle` is in radians, from the x axis to the y axis. `make_oriented_box` derives the rest.
template <class F>
struct alignas(sizeof(F) > 16 ? sizeof(F) : 16) OrientedBoxOf {
  F x, y, width, height, angle;
  F cos, sin;
  F valid_area;  // 0 for a box outside the bounds above, which overlaps nothing.

  PRAE_INLINE F area() const { return valid_area; }
  PRAE_INLINE auto is_finite() const {
    return (x - x) + (y - y) + (width - width) + (height - height) + (angle - angle) == F{};
  }
  // The standard deviations of the box's Gaussian.
  PRAE_INLINE F x_deviation() const {
    return square_root((square(width * cos) + square(height * sin)) * (1.f / 12));
  }
  PRAE_INLINE F y_deviation() const {
    return square_root((square(width * sin) + square(height * cos)) * (1.f / 12));
  }
};

using OrientedBox = OrientedBoxOf<float>;

template <class F>
PRAE_INLINE OrientedBoxOf<F> make_oriented_box(F x, F y, F width, F height, F angle,
                                               const Rotation<F>& rotation) {
  const F magnitude =
      maximum(maximum(maximum(absolute(x), absolute(y)), absolute(angle)), maximum(width, height));
  const auto is_valid = (minimum(width, height) > kMinSide) & (magnitude < kMaxMagnitude);
  return {x, y, width, height, angle, rotation.cos, rotation.sin, is_valid ? width * height : F{}};
}

template <class F>
PRAE_INLINE OrientedBoxOf<F> make_oriented_box(F x, F y, F width, F height, F angle) {
  return make_oriented_box(x, y, width, height, angle, compute_rotation(angle));
}

PRAE_INLINE Point get_center(const OrientedBox& box) { return {box.x, box.y}; }
PRAE_INLINE bool has_area(const OrientedBox& box) { return box.area() > 0; }

// The smallest upright box that contains `box`.
PRAE_INLINE Box get_hull(const OrientedBox& box) {
  return make_centered_box(box.x, box.y,
                           absolute(box.width * box.cos) + absolute(box.height * box.sin),
                           absolute(box.height * box.cos) + absolute(box.width * box.sin));
}

// The first values of a row of extras. An upright box has none.
PRAE_INLINE void write_box_extras(float*, const Box&) {}
PRAE_INLINE void write_box_extras(float* extras, const OrientedBox& box) {
  extras[0] = box.x, extras[1] = box.y, extras[2] = box.width, extras[3] = box.height;
  extras[4] = box.angle;
}

// A box is a Gaussian with Σ = R·diag(w², h²)·Rᵀ/12. With S = Σ₁ + Σ₂ and d between the centers,
// the Bhattacharyya coefficient is √(4·√(det Σ₁·det Σ₂) / det S) · exp(−dᵀS⁻¹d / 4).
//
// The terms are sums of squares in the boxes' own axes. Computed from the entries of S, they would
// lose all precision to cancellation for slivers.
template <class F>
struct GaussianPair {
  F area_product;  // 144 · 4·√(det Σ₁·det Σ₂)
  F mismatch;      // 144 · det S − `area_product`: 0 for equal shapes.
  F offset;        // 12 · dᵀ·adj(S)·d

  PRAE_INLINE GaussianPair(const OrientedBoxOf<F>& a, const OrientedBoxOf<F>& b)
      : area_product(a.area() * b.area() * 4.f),
        mismatch(
            square(a.area() - b.area()) +
            square((a.cos * b.cos + a.sin * b.sin) * (a.width * b.height - a.height * b.width)) +
            square((a.sin * b.cos - a.cos * b.sin) * (a.width * b.width - a.height * b.height))),
        offset(weigh_offset(a, a.x - b.x, a.y - b.y) + weigh_offset(b, a.x - b.x, a.y - b.y)) {}

  PRAE_INLINE F determinant() const { return area_product + mismatch; }

 private:
  PRAE_INLINE static F weigh_offset(const OrientedBoxOf<F>& box, F dx, F dy) {
    return square((dx * box.cos + dy * box.sin) * box.height) +
           square((dy * box.cos - dx * box.sin) * box.width);
  }
};

// ProbIoU: 1 − √(1 − c) for the coefficient c, in a form that is precise near both 0 and 1.
template <class F>
PRAE_INLINE F iou(const OrientedBoxOf<F>& a, const OrientedBoxOf<F>& b) {
  const GaussianPair<F> pair(a, b);
  const F inverse = 1.f / pair.determinant();
  // The bound changes no result. It avoids subnormal numbers, which are slow.
  const F exponent = minimum(pair.offset * inverse * 6.f, splat<F>(36.f));
  const F decay = exponential(-exponent), similarity = pair.area_product * inverse;
  const F series =
      exponent * (1.f - exponent * (0.5f - exponent * (1.f / 6 - exponent * (1.f / 24))));
  const F complement = exponent < 0.1f ? series : 1.f - decay;
  const F remainder = pair.mismatch * inverse + similarity * complement;  // 1 − c²
  const F coefficient = square_root(remainder < 0.5f ? 1.f - remainder : similarity * decay);
  const F overlap = coefficient / (1.f + square_root(remainder / (1.f + coefficient)));
  return coefficient > kMinCoefficient ? overlap : F{};
}

// The signature of the upright `iou` that is given the areas. An oriented box stores its own.
template <class F>
PRAE_INLINE F iou(const OrientedBoxOf<F>& a, F, const OrientedBoxOf<F>& b, F) {
  return iou(a, b);
}

}  // namespace prae
