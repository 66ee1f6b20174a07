// One call's parameters and pointers. Plain data, passed by value to the CUDA kernels.
#pragma once

#include "core/lanes.h"

namespace prae {

constexpr int kMaxLevels = 20;
constexpr int kMaxClasses = 1 << 16;
constexpr int kMaxCandidates = 1 << 20;
constexpr int kMaxIterations = 8;
constexpr int kMaxAnchors = 1 << 24;
constexpr int kMaxBatch = 65535;  // A CUDA grid's height.
constexpr int kMaxMembers = 64;
constexpr int kMaxMergedBoxes = 1 << 16;

enum class BoxCoding { kXyxy, kCxcywh, kYxyx, kAnchor, kDistribution, kYolox, kCenterNet };

enum class AngleCoding { kNone, kRadians, kSigmoid };

PRAE_INLINE bool is_grid_coding(BoxCoding coding) { return coding >= BoxCoding::kAnchor; }

// Some channels of a tensor. Strides are in elements.
struct View {
  const void* data;
  i64 image_stride;
  int anchor_stride, channel_stride;

  template <class T>
  PRAE_INLINE const T* at(int image, int anchor, int channel = 0) const {
    return static_cast<const T*>(data) + image * image_stride + i64(anchor) * anchor_stride +
           i64(channel) * channel_stride;
  }
};

// Anchors with the same decoding parameters: a grid with three anchor shapes is three levels.
struct Level {
  View boxes, scores, objectness, extras, cells;
  int first_anchor, anchors, columns;
  float stride, anchor_width, anchor_height;
};

// `prae_deploy/spec/head.py` documents the fields.
struct Head {
  BoxCoding coding;
  int num_levels, num_anchors, num_classes, class_bits, bins, num_extras, keypoint_size;
  float cell_offset, keypoint_gain, keypoint_offset;
  bool half, logits, has_objectness, has_cells, per_class_boxes;
  // Unless kNone, each level's `extras` is the angle. It is part of the box, so `num_extras` is 0.
  AngleCoding angle_coding;
  // With a single score channel, each anchor's class may come from here instead.
  const i64* labels;
  Level levels[kMaxLevels];

  PRAE_INLINE bool is_oriented() const { return angle_coding != AngleCoding::kNone; }

  PRAE_INLINE const Level& find_level(int anchor) const {
    int n = 0;
    while (anchor >= levels[n].first_anchor + levels[n].anchors) ++n;
    return levels[n];
  }
};

// Bits of `PaddedDetections::faults`.
constexpr int kFaultNotProbabilities = 1, kFaultLabelTooWide = 2;

// `prae_deploy/spec/nodes.py` documents the shapes.
struct PaddedDetections {
  int* count;
  float* boxes;
  float* scores;
  int* classes;
  int* indices;
  int* candidates;
  float* extras;
  int* faults;  // [B], for callers that can raise an error; may be null.
};

struct Thresholds {
  float candidate, score, iou;
};

struct ClusterProblem {
  int batch;
  Thresholds thresholds;
  float iou_step;                // λ
  float friend_threshold;        // θn
  float alphas[kMaxIterations];  // α
  int iterations;
  int max_suppressions;  // ζ
  float vote_threshold;
  bool multi_label, class_agnostic, raise_scores;
  bool describes_clusters;  // Each row of extras ends in the values of a `Support`.
  int extras_width;
  int max_detections, max_candidates;
  const Thresholds* runtime_thresholds;  // May be null.
  const float* class_thresholds;         // [2, C]; may be null.
  PaddedDetections out;
  Head head;
};

struct MergeProblem {
  int batch, members, rows_per_member, weight_rows;
  bool weighted, weighs_boxes;
  float iou_threshold, score_threshold;
  int max_detections;
  const float* boxes;
  const float* scores;
  const int* classes;
  const float* weights;
  const float* runtime_threshold;  // May be null.
  PaddedDetections out;
  int* leaders;  // [B, M, N]: each box's group, or -1. CPU only; may be null.
};

}  // namespace prae
