// A k-d tree that finds the unmerged boxes whose IoU with a query box exceeds a threshold.
#pragma once

#include <algorithm>
#include <climits>

#include "core/box.h"

namespace prae::cpu {

struct RankedBox {
  Box box;
  int rank;  // The index in descending score order.
};

// False for an empty, inverted or overflowing box, whose IoU exceeds no threshold.
inline bool has_valid_area(const Box& box) {
  return box.x1 < box.x2 && box.area() > 0 && box.area() <= kMaxFloat;
}

// One node, and the subtree below it. Nodes are stored in preorder, so `this + 1` is a child.
class BoxTree {
 public:
  // Builds a tree in `nodes`, reordering [first, last): at least one box, all with a valid area.
  // Returns the end of the nodes written, of which there are no more than boxes.
  static BoxTree* build(BoxTree* nodes, RankedBox* first, RankedBox* last) {
    BoxTree& root = *nodes;
    Box inner = first->box;
    root.hull_ = inner;
    root.min_area_ = root.max_area_ = inner.area();
    root.min_rank_ = first->rank;
    root.first_ = first, root.last_ = last, root.second_child_ = nullptr;
    for (const RankedBox* entry = first + 1; entry < last; ++entry) {
      const Box &box = entry->box, hull = root.hull_;
      root.hull_ = {minimum(hull.x1, box.x1), minimum(hull.y1, box.y1), maximum(hull.x2, box.x2),
                    maximum(hull.y2, box.y2)};
      inner = {maximum(inner.x1, box.x1), maximum(inner.y1, box.y1), minimum(inner.x2, box.x2),
               minimum(inner.y2, box.y2)};
      root.min_area_ = minimum(root.min_area_, box.area());
      root.max_area_ = maximum(root.max_area_, box.area());
      root.min_rank_ = minimum(root.min_rank_, entry->rank);
    }
    if (last - first <= kLeafSize) {
      std::sort(first, last, [](const auto& a, const auto& b) { return a.rank < b.rank; });
      return nodes + 1;
    }

    constexpr float Box::* kCoordinates[] = {&Box::x1, &Box::y1, &Box::x2, &Box::y2};
    const float ranges[] = {inner.x1 - root.hull_.x1, inner.y1 - root.hull_.y1,
                            root.hull_.x2 - inner.x2, root.hull_.y2 - inner.y2};
    const auto widest = kCoordinates[std::max_element(ranges, ranges + 4) - ranges];
    RankedBox* const median = first + (last - first) / 2;
    std::nth_element(first, median, last, [widest](const auto& a, const auto& b) {
      return a.box.*widest < b.box.*widest;
    });
    root.second_child_ = build(nodes + 1, first, median);
    return build(root.second_child_, median, last);
  }

  struct Query {
    Box box;  // Has a valid area.
    float iou_threshold;
    const bool* is_merged;     // By rank. A box that is merged stays merged.
    int rank_limit = INT_MAX;  // Exclusive. The visitor may lower it.
  };

  // Calls `visit(rank)` for each match. Mutates the tree, so later searches skip merged subtrees.
  template <class Visit>
  void search(const Query& query, const Visit& visit) {
    if (min_rank_ >= query.rank_limit || !may_overlap(query)) return;
    if (second_child_) {
      BoxTree *better = this + 1, *worse = second_child_;
      if (worse->min_rank_ < better->min_rank_) std::swap(better, worse);
      better->search(query, visit);
      worse->search(query, visit);
      min_rank_ = minimum(better->min_rank_, worse->min_rank_);
      return;
    }
    while (first_ < last_ && query.is_merged[first_->rank]) ++first_;
    min_rank_ = first_ < last_ ? first_->rank : INT_MAX;
    for (const RankedBox* entry = first_; entry < last_ && entry->rank < query.rank_limit;
         ++entry) {
      if (iou(query.box, entry->box) > query.iou_threshold && !query.is_merged[entry->rank]) {
        visit(entry->rank);
      }
    }
  }

 private:
  static constexpr int kLeafSize = 32;

  // The operations of `iou`, applied to bounds. Rounding is monotonic, so no margin is needed.
  bool may_overlap(const Query& query) const {
    const float area = query.box.area();
    const float shared = minimum(intersection(query.box, hull_), minimum(area, max_area_));
    return shared / (area + min_area_ - shared) > query.iou_threshold;
  }

  Box hull_;
  float min_area_, max_area_;
  int min_rank_;  // A lower bound on the ranks of the unmerged boxes.
  const RankedBox *first_, *last_;
  BoxTree* second_child_;  // Null in a leaf, whose boxes are sorted by rank.
};

}  // namespace prae::cpu
