// The one pass over all scores. It has no branch that depends on them and stores only to fixed
// addresses, so it is memory-bound. It writes *hit masks* that mark where a score exceeds the raw
// threshold.
#pragma once

#include "core/problem.h"
#include "cpu/simd.h"

namespace prae::cpu {
namespace {

// How many classes share a mask bit, and are read together: a *band*.
constexpr int kBand = 4;
// How many anchors share a mask when they are far apart in memory: a *run*.
constexpr int kRun = 8;

// Lists the indices of the non-zero masks, and returns their count. `listed` may alias `hit_masks`.
PRAE_INLINE int list_hits(const u32* hit_masks, int size, int* listed) {
  int count = 0;
  for (int base = 0; base < size; base += kLanes) {
    const u32 hit_count = mask_where(load(reinterpret_cast<const int*>(hit_masks) + base) != 0);
    if (hit_count) count += append(listed + count, base, hit_count & mask_first_lanes(size - base));
  }
  return count;
}

// For consecutive anchors: sets bit b % 32 of each vector's mask if band b of the classes passes.
template <class T>
void mark_passing_bands(const T* scores, i64 class_stride, int anchors, int classes,
                        float raw_threshold, u32* hit_masks) {
  const int full_count = anchors / kLanes;
  const Floats raw_thresholds = splat<Floats>(raw_threshold);
  memset(hit_masks, 0, full_count * sizeof *hit_masks);
  hit_masks[full_count] = ~0u;
  for (int band = 0; band * kBand < classes; ++band) {
    const T* rows[kBand];
    for (int n = 0; n < kBand; ++n) {
      rows[n] = scores + minimum(band * kBand + n, classes - 1) * class_stride;
    }
    for (int vector = 0; vector < full_count; ++vector) {
      Floats max_value = raw_thresholds;
      for (const T* row : rows) max_value = maximum(load(row + vector * kLanes), max_value);
      hit_masks[vector] |= u32(mask_greater(max_value, raw_thresholds) != 0) << band % 32;
    }
  }
}

// Lists the anchors whose objectness passes, and returns their number.
template <class T>
int list_objects(const View& objectness, int image, int anchors, float raw_threshold,
                 u32* hit_masks, int* listed) {
  const T* const first = objectness.at<T>(image, 0);
  const i64 stride = objectness.anchor_stride;
  const int full_count = anchors / kRun;
  for (int run = 0; run < full_count; ++run) {
    float max_value = raw_threshold;
    for (int n = 0; n < kRun; ++n)
      max_value = maximum(to_float(first[(run * kRun + n) * stride]), max_value);
    hit_masks[run] = max_value > raw_threshold;
  }
  hit_masks[full_count] = true;

  int* const runs = reinterpret_cast<int*>(hit_masks);
  const int hit_count = list_hits(hit_masks, full_count + 1, runs);
  int count = 0;
  for (int n = 0; n < hit_count; ++n) {
    for (int anchor = runs[n] * kRun; anchor < minimum((runs[n] + 1) * kRun, anchors); ++anchor) {
      listed[count] = anchor;
      count += to_float(first[anchor * stride]) > raw_threshold;
    }
  }
  return count;
}

// For consecutive classes: lists the anchors of which one passes, and returns their number.
template <class T>
int list_rows(const View& scores, int image, int anchors, int classes, float raw_threshold,
              u32* hit_masks, int* listed) {
  const Floats raw_thresholds = splat<Floats>(raw_threshold);
  for (int anchor = 0; anchor < anchors; ++anchor) {
    const T* row = scores.at<T>(image, anchor);
    // The last vector overlaps the one before it instead of being partial.
    Floats max_value = maximum(
        load(row + maximum(classes - kLanes, 0), 1, minimum(classes, kLanes)), raw_thresholds);
    for (int offset = 0; offset + kLanes < classes; offset += kLanes)
      max_value = maximum(load(row + offset), max_value);
    hit_masks[anchor] = mask_greater(max_value, raw_thresholds);
  }
  return list_hits(hit_masks, anchors, listed);
}

}  // namespace
}  // namespace prae::cpu
