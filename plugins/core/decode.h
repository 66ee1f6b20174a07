// From a head's channels to scores, boxes and extras.
#pragma once

#include "core/box.h"
#include "core/oriented.h"
#include "core/problem.h"

namespace prae {

// Within 0 to 1, and 0 if it is not finite.
template <class F>
PRAE_INLINE F clamp_probability(F x) {
  return x <= kMaxFloat ? minimum(maximum(x, F{}), splat<F>(1.f)) : F{};
}

template <class F>
PRAE_INLINE F activate(const Head& head, F raw) {
  return clamp_probability(head.logits ? sigmoid(raw) : raw);
}

// No raw value at or below this activates to more than `threshold`, so logits are rejected
// without a sigmoid. It only prunes, and so may differ a little between devices.
PRAE_INLINE float get_raw_threshold(const Head& head, float threshold) {
  const float lowered = threshold * 0.999f;
  return head.logits ? logf(lowered / (1.f - lowered)) : threshold;
}

// The expected distance under a softmax over `bins` channels.
template <class F, class Channel>
PRAE_INLINE F compute_expected_distance(const Channel& channel, int first, int bins) {
  if (bins == 1) return channel(first);
  F max_logit = channel(first);
  for (int bin = 1; bin < bins; ++bin) max_logit = maximum(channel(first + bin), max_logit);
  F total{}, moment{};
  for (int bin = 0; bin < bins; ++bin) {
    const F weight = exponential(channel(first + bin) - max_logit);
    total += weight;
    moment += weight * float(bin);
  }
  return moment / total;
}

// `sides` are left, top, right and bottom, in cells.
template <class F>
PRAE_INLINE BoxOf<F> decode_distance_box(const Head& head, const F* sides, F column, F row,
                                         float stride) {
  const F x = column + head.cell_offset, y = row + head.cell_offset;
  return {(x - sides[0]) * stride, (y - sides[1]) * stride, (x + sides[2]) * stride,
          (y + sides[3]) * stride};
}

// In both, `channel(n)` reads the box's n-th channel.
template <class F, class Channel>
PRAE_INLINE BoxOf<F> decode_pixel_box(const Head& head, const Channel& channel) {
  const F a = channel(0), b = channel(1), c = channel(2), d = channel(3);
  if (head.coding == BoxCoding::kCxcywh) return make_centered_box(a, b, c, d);
  return head.coding == BoxCoding::kYxyx ? BoxOf<F>{b, a, d, c} : BoxOf<F>{a, b, c, d};
}

template <class F, class Channel>
PRAE_INLINE BoxOf<F> decode_grid_box(const Head& head, const Level& level, const Channel& channel,
                                     F column, F row) {
  const float stride = level.stride;
  if (head.coding == BoxCoding::kDistribution) {
    const auto side = [&](int n) {
      return compute_expected_distance<F>(channel, n * head.bins, head.bins);
    };
    const F sides[] = {side(0), side(1), side(2), side(3)};
    return decode_distance_box(head, sides, column, row, stride);
  }
  const F a = channel(0), b = channel(1), c = channel(2), d = channel(3);
  if (head.coding == BoxCoding::kAnchor) {
    const F width = sigmoid(c) * 2.f, height = sigmoid(d) * 2.f;
    return make_centered_box(
        (sigmoid(a) * 2.f - 0.5f + column) * stride, (sigmoid(b) * 2.f - 0.5f + row) * stride,
        width * width * level.anchor_width, height * height * level.anchor_height);
  }
  if (head.coding == BoxCoding::kYolox) {
    return make_centered_box((a + column) * stride, (b + row) * stride, exponential(c) * stride,
                             exponential(d) * stride);
  }
  return make_centered_box((c + column) * stride, (d + row) * stride, a * stride,
                           b * stride);  // CenterNet
}

template <class F>
PRAE_INLINE F decode_angle(const Head& head, F raw) {
  return head.angle_coding == AngleCoding::kSigmoid ? (sigmoid(raw) - 0.25f) * 3.14159265f : raw;
}

// As `decode_distance_box`, with `sides` along the box's own axes.
template <class F>
PRAE_INLINE OrientedBoxOf<F> decode_oriented_distance_box(const Head& head, const F* sides, F angle,
                                                          F column, F row, float stride) {
  const Rotation<F> rotation = compute_rotation(angle);
  const F along = (sides[2] - sides[0]) * 0.5f, across = (sides[3] - sides[1]) * 0.5f;
  const F x = (along * rotation.cos - across * rotation.sin) + (column + head.cell_offset);
  const F y = (along * rotation.sin + across * rotation.cos) + (row + head.cell_offset);
  return make_oriented_box(x * stride, y * stride, (sides[0] + sides[2]) * stride,
                           (sides[1] + sides[3]) * stride, angle, rotation);
}

// `column` and `row` are unused unless the head is on a grid.
template <class F, class Channel>
PRAE_INLINE OrientedBoxOf<F> decode_oriented_box(const Head& head, const Level& level,
                                                 const Channel& channel, F angle, F column, F row) {
  if (head.coding == BoxCoding::kCxcywh)
    return make_oriented_box<F>(channel(0), channel(1), channel(2), channel(3), angle);
  F sides[4];
  for (int n = 0; n < 4; ++n)
    sides[n] = compute_expected_distance<F>(channel, n * head.bins, head.bins);
  return decode_oriented_distance_box(head, sides, angle, column, row, level.stride);
}

// One anchor of one image; `index` counts within the level. T is float or Half.
template <class T>
struct Anchor {
  const Head& head;
  const Level& level;
  int image, index;

  PRAE_INLINE float read(const View& view, int channel) const {
    return to_float(*view.at<T>(image, index, channel));
  }
  PRAE_INLINE float column() const {
    return head.has_cells ? read(level.cells, 0) : float(index % level.columns);
  }
  PRAE_INLINE float row() const {
    return head.has_cells ? read(level.cells, 1) : float(index / level.columns);
  }

  PRAE_INLINE float objectness() const {
    return head.has_objectness ? activate(head, read(level.objectness, 0)) : 1.f;
  }

  PRAE_INLINE Box box() const {
    if (!is_grid_coding(head.coding)) return box_of_class(0);
    const auto channel = [&](int n) { return read(level.boxes, n); };
    return decode_grid_box(head, level, channel, column(), row());
  }

  PRAE_INLINE float angle() const { return decode_angle(head, read(level.extras, 0)); }

  PRAE_INLINE OrientedBox oriented_box() const {
    const auto channel = [&](int n) { return read(level.boxes, n); };
    return decode_oriented_box(head, level, channel, angle(), column(), row());
  }

  // For a head with `per_class_boxes`, which are never on a grid.
  PRAE_INLINE Box box_of_class(int index) const {
    return decode_pixel_box<float>(head, [&](int n) { return read(level.boxes, 4 * index + n); });
  }

  PRAE_INLINE float extra(int channel) const {
    const float raw = read(level.extras, channel);
    if (head.keypoint_size == 0) return raw;
    const int part = channel % head.keypoint_size;
    if (part == 2) return sigmoid(raw);
    const float cell = part == 0 ? column() : row();
    return (raw * head.keypoint_gain + (head.keypoint_offset + cell)) * level.stride;
  }
};

// `anchor` counts over all levels.
template <class T>
PRAE_INLINE Anchor<T> find_anchor(const Head& head, int image, int anchor) {
  const Level& level = head.find_level(anchor);
  return {head, level, image, anchor - level.first_anchor};
}

// Logits passed as probabilities are detected in two ways: an object's score is above 1...
template <class F>
PRAE_INLINE auto is_above_one(F raw) {
  return (raw > 1.001f) & (raw <= kMaxFloat);
}

// ...or background scores are negative. Two equal values are more likely padding.
template <class T>
PRAE_INLINE bool has_negative_background(const Head& head, int image) {
  if (head.logits || head.labels || head.num_anchors == 0) return false;
  const Anchor<T> first = find_anchor<T>(head, image, 0);
  const Anchor<T> last = find_anchor<T>(head, image, head.num_anchors - 1);
  const float a = first.read(first.level.scores, 0), b = last.read(last.level.scores, 0);
  return a < -0.001f && b < -0.001f && a != b && is_finite(a + b);
}

}  // namespace prae
