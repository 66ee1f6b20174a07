// P-NMS: one group of an ensemble's boxes.
// Equations are those of Mao et al., "Probabilistic Ranking-Aware Ensembles", 2021.
#pragma once

#include "core/selection.h"

namespace prae {

// One image's boxes, by position: member · rows_per_member + row.
struct MemberBoxes {
  const MergeProblem& problem;
  int image;

  PRAE_INLINE int size() const { return problem.members * problem.rows_per_member; }
  PRAE_INLINE i64 at(int position) const { return i64(image) * size() + position; }
  PRAE_INLINE int member(int position) const { return position / problem.rows_per_member; }
  PRAE_INLINE int class_index(int position) const { return problem.classes[at(position)]; }
  PRAE_INLINE Box box(int position) const {
    const float* corners = problem.boxes + 4 * at(position);
    return {corners[0], corners[1], corners[2], corners[3]};
  }

  PRAE_INLINE u32 weight_row(int position) const {
    return problem.weight_rows == 1 ? 0 : u32(class_index(position));
  }
  PRAE_INLINE float weight(int position) const {
    return problem.weights[i64(weight_row(position)) * problem.members + member(position)];
  }

  // 0 if the box takes no part.
  PRAE_INLINE u64 key(int position) const {
    const float score = clamp_probability(problem.scores[at(position)]);
    const bool has_weight = !problem.weighted || weight_row(position) < u32(problem.weight_rows);
    return score > 0 && has_weight && box(position).is_finite() ? make_key(score, position) : 0;
  }
};

// Boxes join in order of descending score, the leader first.
class Group {
 public:
  PRAE_INLINE Group(const MemberBoxes& boxes, u64 leader)
      : boxes_(boxes), leader_(boxes.box(get_position(leader))), top_score_(get_score(leader)) {
    join(leader);
  }

  PRAE_INLINE bool overlaps(const Box& box) const {
    return iou(leader_, box) > boxes_.problem.iou_threshold;
  }

  // Whether the box joined: `weighted` takes only the best box of each member.
  PRAE_INLINE bool join(u64 key) {
    const int position = get_position(key);
    const bool weighted = boxes_.problem.weighted;
    const u64 member = u64(1) << boxes_.member(position);
    if (weighted && (members_ & member)) return false;
    members_ |= member;
    ++size_;
    scores_ += weighted ? boxes_.weight(position) * get_score(key) : get_score(key);

    // Eq. 16, relative to the leader so that a lone box is returned exactly.
    const float relative = get_score(key) / top_score_;
    // The least weight keeps a group of members with weight 0 from dividing by it.
    const float vote =
        boxes_.problem.weighs_boxes ? relative * maximum(boxes_.weight(position), 1e-3f) : relative;
    const float weight = weighted ? vote * vote : relative;
    const Box box = boxes_.box(position);
    weights_ += weight;
    offsets_.x1 += weight * (box.x1 - leader_.x1), offsets_.y1 += weight * (box.y1 - leader_.y1);
    offsets_.x2 += weight * (box.x2 - leader_.x2), offsets_.y2 += weight * (box.y2 - leader_.y2);
    return true;
  }

  PRAE_INLINE float score() const {
    return clamp_probability(boxes_.problem.weighted ? scores_ : scores_ / float(size_));
  }

  PRAE_INLINE Box box() const {
    return {leader_.x1 + offsets_.x1 / weights_, leader_.y1 + offsets_.y1 / weights_,
            leader_.x2 + offsets_.x2 / weights_, leader_.y2 + offsets_.y2 / weights_};
  }

 private:
  const MemberBoxes& boxes_;
  Box leader_, offsets_{};
  float top_score_, scores_ = 0, weights_ = 0;
  u64 members_ = 0;
  int size_ = 0;
};

PRAE_INLINE float get_score_threshold(const MergeProblem& problem) {
  return problem.runtime_threshold ? clamp_probability(*problem.runtime_threshold)
                                   : problem.score_threshold;
}

}  // namespace prae
