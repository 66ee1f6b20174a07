// Step 1: the (anchor, class) pairs above the threshold, and their boxes, guided by the hit masks.
#pragma once

#include "core/selection.h"
#include "cpu/hints.h"
#include "cpu/sort.h"
#include "cpu/workspace.h"

namespace prae::cpu {
namespace {

template <class T, class Geometry>
class Selector {
 public:
  Selector(const ClusterProblem& problem, const Level& level, int image,
           const Selection<Geometry>& selection)
      : problem_(problem),
        head_(problem.head),
        level_(level),
        image_(image),
        classes_(head_.num_classes),
        selection_(selection),
        threshold_(get_thresholds(problem).candidate),
        raw_threshold_(get_raw_threshold(head_, threshold_)),
        has_class_filters_(problem.class_thresholds || head_.per_class_boxes) {}

  Selection<Geometry> run() {
    const View& scores = level_.scores;
    if (scores.anchor_stride != 1 && (scores.channel_stride == 1 || classes_ == 1)) {
      select_by_rows();
    } else {
      select_by_columns();
    }
    if (!head_.logits && mask_where(is_above_one(highest_raw_))) {
      selection_.faults |= kFaultNotProbabilities;
    }
    return selection_;
  }

 private:
  // The classes of an anchor are contiguous: vectors run along them.
  void select_by_rows() {
    int* const anchors = selection_.listed;
    const int count = head_.has_objectness
                          ? list_objects<T>(level_.objectness, image_, level_.anchors,
                                            raw_threshold_, selection_.hit_masks, anchors)
                          : list_rows<T>(level_.scores, image_, level_.anchors, classes_,
                                         raw_threshold_, selection_.hit_masks, anchors);
    constexpr int kPrefetchDistance = 8;
    for (int n = -kPrefetchDistance; n < count; ++n) {
      if (n + kPrefetchDistance < count) prefetch_row(anchors[n + kPrefetchDistance]);
      if (n >= 0) select_row({head_, level_, image_, anchors[n]});
      enforce_capacity();
    }
  }

  PRAE_INLINE void prefetch_row(int anchor) const {
    const char* row = reinterpret_cast<const char*>(level_.scores.at<T>(image_, anchor));
    const int bytes = minimum<int>(classes_ * sizeof(T), 512);
    for (int offset = 0; offset < bytes; offset += 64) __builtin_prefetch(row + offset);
    __builtin_prefetch(row + bytes - 1);
    __builtin_prefetch(level_.boxes.at<T>(image_, anchor));
  }

  PRAE_INLINE static auto decode_box(const Anchor<T>& anchor) {
    if constexpr (Geometry::kIsOriented) {
      return anchor.oriented_box();
    } else {
      return anchor.box();
    }
  }

  PRAE_INLINE void select_row(const Anchor<T>& anchor) {
    if (!head_.per_class_boxes) {
      const auto box = decode_box(anchor);
      if (!box.is_finite()) return;
      selection_.anchor_boxes.set(level_.first_anchor + anchor.index, box);
    }
    const Floats objectness = head_.has_objectness
                                  ? activated(splat<Floats>(anchor.read(level_.objectness, 0)))
                                  : splat<Floats>(1.f);
    const T* row = level_.scores.at<T>(image_, anchor.index);
    Best best;
    for (int offset = 0; offset < classes_; offset += kLanes) {
      const Floats scores =
          activated(load(row + offset, 1, minimum(classes_ - offset, kLanes))) * objectness;
      if (problem_.multi_label) {
        append_keys(scores, splat<Ints>(anchor.index), get_lane_indices() + offset,
                    mask_first_lanes(classes_ - offset));
      } else {
        best.update(get_lane_indices() + offset < classes_ ? scores : Floats{},
                    get_lane_indices() + offset);
      }
    }
    if (problem_.multi_label) return;
    const Floats max_value = fold(best.scores, [](Floats a, Floats b) { return maximum(a, b); });
    const Ints first = fold(best.scores == max_value ? best.classes : splat<Ints>(kMaxClasses),
                            [](Ints a, Ints b) { return minimum(a, b); });
    append_keys(max_value, splat<Ints>(anchor.index), first, 1);
  }

  // Vectors run along the anchors.
  void select_by_columns() {
    const int anchors = level_.anchors;
    const View& filter_view = head_.has_objectness ? level_.objectness : level_.scores;
    u32* const hit_masks = selection_.hit_masks;
    if (filter_view.anchor_stride == 1) {
      mark_passing_bands(filter_view.at<T>(image_, 0), filter_view.channel_stride, anchors,
                         head_.has_objectness ? 1 : classes_, raw_threshold_, hit_masks);
    } else {
      memset(hit_masks, 0xff, ceil_div(anchors, kLanes) * sizeof *hit_masks);
    }
    const int* const vectors = selection_.listed;
    const int hit_count = list_hits(hit_masks, ceil_div(anchors, kLanes), selection_.listed);
    constexpr int kPrefetchDistance = 3;
    for (int n = 0; n < hit_count; ++n) {
      if (n + kPrefetchDistance < hit_count) prefetch_column(vectors[n + kPrefetchDistance]);
      const int first = vectors[n] * kLanes, count = minimum(anchors - first, kLanes);
      if (head_.has_objectness) {
        const Floats objectness = activated(read(level_.objectness, first, count, 0));
        const u32 bands = find_passing_bands(first, count, get_raw_thresholds(objectness));
        if (bands) select_column(first, count, objectness, bands);
      } else {
        select_column(first, count, splat<Floats>(1.f), hit_masks[vectors[n]]);
      }
      enforce_capacity();
    }
  }

  // The boxes, and the band that is visited first.
  PRAE_INLINE void prefetch_column(int vector) const {
    const int last = minimum((vector + 1) * kLanes, level_.anchors) - 1;
    const auto prefetch = [&](const View& view, int begin, int end) {
      for (int channel = begin; channel < end; ++channel) {
        __builtin_prefetch(view.at<T>(image_, vector * kLanes, channel));
        __builtin_prefetch(view.at<T>(image_, last, channel));
      }
    };
    const int first_class = __builtin_ctz(selection_.hit_masks[vector]) * kBand;
    prefetch(level_.boxes, 0, head_.coding == BoxCoding::kDistribution ? 4 * head_.bins : 4);
    prefetch(level_.scores, first_class, minimum(first_class + kBand, classes_));
  }

  // The bound that a raw class score must exceed. For logits, σ(x) < e^x, and a float's bits, read
  // as a number, are a lower bound of its logarithm.
  PRAE_INLINE Floats get_raw_thresholds(Floats objectness) const {
    const Floats required = threshold_ * 0.999f / objectness;
    if (!head_.logits) return required;
    const Floats log2 =
        __builtin_convertvector(bit_cast<Ints>(required), Floats) * 0x1p-23f - 127.f;
    return maximum(required > 1e-37f ? log2 * 0.69314718f : splat<Floats>(raw_threshold_),
                   splat<Floats>(raw_threshold_));
  }

  PRAE_INLINE u32 find_passing_bands(int first, int count, Floats raw_thresholds) const {
    u32 bands = 0;
    for (int band = 0; band * kBand < classes_; ++band) {
      Floats max_value = raw_thresholds;
      for (int n = 0; n < kBand; ++n) {
        max_value = maximum(
            read(level_.scores, first, count, minimum(band * kBand + n, classes_ - 1)), max_value);
      }
      bands |= u32(mask_greater(max_value, raw_thresholds) != 0) << band % 32;
    }
    return bands;
  }

  PRAE_INLINE void select_column(int first, int count, Floats objectness, u32 bands) {
    u32 usable = mask_first_lanes(count);
    if (!head_.per_class_boxes) usable &= store_boxes(first, count);
    Best best;
    for (int base = 0; base < classes_; base += 64) {
      for_each_bit(find_passing_classes(first, count, base, bands), [&](int bit) {
        const int index = base + bit;
        const Floats scores = activated(read(level_.scores, first, count, index)) * objectness;
        if (problem_.multi_label) {
          append_keys(scores, get_lane_indices() + first, splat<Ints>(index), usable);
        } else {
          best.update(scores, splat<Ints>(index));
        }
      });
    }
    if (!problem_.multi_label)
      append_keys(best.scores, get_lane_indices() + first, best.classes, usable);
  }

  // A bit for each of the 64 classes from `base` that is in `bands` and has a passing raw score.
  PRAE_INLINE u64 find_passing_classes(int first, int count, int base, u32 bands) const {
    const int class_count = minimum(classes_ - base, 64);
    u64 passing = 0;
    for_each_bit(bands >> base / kBand % 32 & ((1u << ceil_div(class_count, kBand)) - 1),
                 [&](int band) {
                   for (int n = 0; n < kBand; ++n) {
                     const int bit = minimum(band * kBand + n, class_count - 1);
                     const Floats raw = read(level_.scores, first, count, base + bit);
                     passing |= u64(mask_greater(raw, raw_threshold_) != 0) << bit;
                   }
                 });
    return passing;
  }

  // Returns the lanes whose box is finite.
  PRAE_INLINE u32 store_boxes(int first, int count) const {
    const auto boxes = decode_boxes(first, count);
    store(selection_.anchor_boxes, level_.first_anchor + first, boxes);
    return mask_where(boxes.is_finite());
  }

  PRAE_INLINE auto decode_boxes(int first, int count) const {
    const auto channel = [&](int n) { return read(level_.boxes, first, count, n); };
    const Cells cells = is_grid_coding(head_.coding) ? get_cells(first, count) : Cells{};
    if constexpr (Geometry::kIsOriented) {
      const Floats angles = decode_angle(head_, read(level_.extras, first, count, 0));
      return decode_oriented_box(head_, level_, channel, angles, cells.columns, cells.rows);
    } else {
      return is_grid_coding(head_.coding)
                 ? decode_grid_box(head_, level_, channel, cells.columns, cells.rows)
                 : decode_pixel_box<Floats>(head_, channel);
    }
  }

  struct Cells {
    Floats columns, rows;
  };

  PRAE_INLINE Cells get_cells(int first, int count) const {
    if (head_.has_cells)
      return {read(level_.cells, first, count, 0), read(level_.cells, first, count, 1)};
    const Ints cells = get_lane_indices() + first, rows = cells / level_.columns;
    return {__builtin_convertvector(cells - rows * level_.columns, Floats),
            __builtin_convertvector(rows, Floats)};
  }

  // Classes arrive in ascending order, so a tie keeps the earlier.
  struct Best {
    Floats scores{};
    Ints classes{};

    PRAE_INLINE void update(Floats others, Ints other_classes) {
      classes = others > scores ? other_classes : classes;
      scores = maximum(others, scores);
    }
  };

  // `anchors` count within the level. Keys are written whether or not any lane passes: a branch
  // on that would often be mispredicted.
  PRAE_INLINE void append_keys(Floats scores, Ints anchors, Ints classes, u32 lanes) {
    lanes &= mask_greater(scores, threshold_);
    if (kLanes == 4 && !lanes) return;  // Few of these short vectors have one.
    if (has_class_filters_) {
      for_each_bit(lanes, [&](int lane) {
        const Anchor<T> anchor{head_, level_, image_, anchors[lane]};
        if (!passes_class_filters(problem_, anchor, classes[lane], scores[lane]))
          lanes ^= 1u << lane;
      });
    }
    selection_.total += __builtin_popcount(lanes);
    lanes &= mask_greater(scores, selection_.cutoff);
    const Ints bits = compress(bit_cast<Ints>(scores), lanes);
    const Words positions =
        make_position(head_, Words(anchors + level_.first_anchor), Words(classes));
    store_joined(selection_.keys + selection_.size, bits,
                 ~compress(Ints(positions), lanes));  // `make_key`
    selection_.size += __builtin_popcount(lanes);
  }

  // Called between anchors: later anchors lose every tie with the lowest retained key.
  PRAE_INLINE void enforce_capacity() {
    if (selection_.size <= selection_.capacity) return;
    selection_.size = sort_largest(selection_.keys, selection_.size, problem_.max_candidates,
                                   selection_.scratch_keys);
    selection_.cutoff = get_score(selection_.keys[selection_.size - 1]);
  }

  PRAE_INLINE Floats read(const View& view, int first, int count, int channel) const {
    return load(view.at<T>(image_, first, channel), view.anchor_stride, count);
  }

  PRAE_INLINE Floats activated(Floats raw) {
    highest_raw_ = maximum(raw <= kMaxFloat ? raw : Floats{}, highest_raw_);
    return activate(head_, raw);
  }

  const ClusterProblem& problem_;
  const Head& head_;
  const Level level_;
  const int image_, classes_;
  Selection<Geometry> selection_;  // A copy stays in registers while keys are written.
  const float threshold_, raw_threshold_;
  const bool has_class_filters_;
  Floats highest_raw_{};
};

template <class T, class Geometry>
[[gnu::flatten]] void select_as(const ClusterProblem& problem, int image,
                                Selection<Geometry>& selection) {
  for (int n = 0; n < problem.head.num_levels; ++n) {
    selection = Selector<T, Geometry>(problem, problem.head.levels[n], image, selection).run();
  }
  if (has_negative_background<T>(problem.head, image)) selection.faults |= kFaultNotProbabilities;
}

template <class Geometry>
void select(const ClusterProblem& problem, int image, Selection<Geometry>& selection) {
  (problem.head.half ? select_as<Half, Geometry> : select_as<float, Geometry>)(problem, image,
                                                                               selection);
}

}  // namespace
}  // namespace prae::cpu
