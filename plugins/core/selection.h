// Candidate keys, the selection order and the threshold tests.
#pragma once

#include "core/decode.h"

namespace prae {

// Keys sort by score, then by lower position: a larger key is earlier in the selection order.
// Scores are never negative, so their bits compare as they do.
PRAE_INLINE u64 make_key(float score, u32 position) {
  return u64(bit_cast<u32>(score)) << 32 | u32(~position);
}
PRAE_INLINE float get_score(u64 key) { return bit_cast<float>(u32(key >> 32)); }
PRAE_INLINE u32 get_position(u64 key) { return ~u32(key); }

template <class Word>
PRAE_INLINE Word make_position(const Head& head, Word anchor, Word class_index) {
  return anchor << head.class_bits | class_index;
}
PRAE_INLINE u64 make_candidate_key(const Head& head, float score, int anchor, int class_index) {
  return make_key(score, make_position<u32>(head, anchor, class_index));
}
PRAE_INLINE int get_anchor_index(const Head& head, u64 key) {
  return int(get_position(key) >> head.class_bits);
}
PRAE_INLINE int get_class(const Head& head, u64 key) {
  const u32 position = get_position(key);
  return head.labels ? int(head.labels[position]) : int(position & ((1u << head.class_bits) - 1));
}
PRAE_INLINE bool is_label_too_wide(const Head& head, u64 key) {
  return head.labels && head.labels[get_position(key)] != get_class(head, key);
}

// Only boxes of one group exchange messages.
PRAE_INLINE int get_group(const ClusterProblem& problem, u64 key) {
  return problem.class_agnostic ? 0 : get_class(problem.head, key);
}

PRAE_INLINE Thresholds get_thresholds(const ClusterProblem& problem) {
  if (!problem.runtime_thresholds) return problem.thresholds;
  const Thresholds values = *problem.runtime_thresholds;
  return {clamp_probability(values.candidate), clamp_probability(values.score),
          clamp_probability(values.iou)};
}

// The tests besides the global threshold: the per-class threshold, and a finite per-class box.
template <class T>
PRAE_INLINE bool passes_class_filters(const ClusterProblem& problem, const Anchor<T>& anchor,
                                      int class_index, float score) {
  return (!problem.class_thresholds || score > problem.class_thresholds[class_index]) &&
         (!problem.head.per_class_boxes || anchor.box_of_class(class_index).is_finite());
}

// The output score of a candidate whose score after the last iteration is `propagated`.
PRAE_INLINE float cap_score(const ClusterProblem& problem, float propagated, u64 key) {
  return problem.raise_scores ? propagated : minimum(propagated, get_score(key));
}

PRAE_INLINE bool is_reported(const ClusterProblem& problem, const Thresholds& thresholds,
                             float score, u64 key) {
  const float* class_thresholds = problem.class_thresholds;
  return score > thresholds.score &&
         (!class_thresholds ||
          score > class_thresholds[problem.head.num_classes + get_class(problem.head, key)]);
}

// `row` counts over the whole batch.
PRAE_INLINE void write_row(const PaddedDetections& out, i64 row, const Box& box, float score,
                           int class_index, int index) {
  float* corners = out.boxes + 4 * row;
  corners[0] = box.x1, corners[1] = box.y1, corners[2] = box.x2, corners[3] = box.y2;
  out.scores[row] = score;
  out.classes[row] = class_index;
  out.indices[row] = index;
}

}  // namespace prae
