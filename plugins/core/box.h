// Boxes and their overlap.
#pragma once

#include "core/lanes.h"

namespace prae {

template <class F>
struct alignas(4 * sizeof(F) > 16 ? sizeof(F) : 16) BoxOf {
  F x1, y1, x2, y2;

  PRAE_INLINE F width() const { return x2 - x1; }
  PRAE_INLINE F height() const { return y2 - y1; }
  PRAE_INLINE F area() const { return width() * height(); }
  PRAE_INLINE auto is_finite() const {
    return (x1 - x1) + (y1 - y1) + (x2 - x2) + (y2 - y2) == F{};
  }
};

using Box = BoxOf<float>;

template <class F>
PRAE_INLINE BoxOf<F> make_centered_box(F x, F y, F width, F height) {
  return {x - width * 0.5f, y - height * 0.5f, x + width * 0.5f, y + height * 0.5f};
}

struct Point {
  float x, y;
};

// Halved first, so that it cannot overflow.
PRAE_INLINE Point get_center(const Box& box) {
  return {box.x1 * 0.5f + box.x2 * 0.5f, box.y1 * 0.5f + box.y2 * 0.5f};
}
PRAE_INLINE bool has_area(const Box& box) { return box.width() > 0 && box.height() > 0; }
PRAE_INLINE const Box& get_hull(const Box& box) { return box; }

// 0 if either box is empty or inverted.
template <class F>
PRAE_INLINE F intersection(const BoxOf<F>& a, const BoxOf<F>& b) {
  const F width = minimum(a.x2, b.x2) - maximum(a.x1, b.x1);
  const F height = minimum(a.y2, b.y2) - maximum(a.y1, b.y1);
  return minimum(width, height) > 0.f ? width * height : F{};
}

// NaN where the union is empty or overflows. Callers only ask `iou > threshold`, so that acts as 0.
template <class F>
PRAE_INLINE F iou(const BoxOf<F>& a, F area_a, const BoxOf<F>& b, F area_b) {
  const F shared = intersection(a, b);
  return shared / (area_a + area_b - shared);
}

PRAE_INLINE float iou(const Box& a, const Box& b) { return iou(a, a.area(), b, b.area()); }

}  // namespace prae
