// Which boxes overlap: the paper's graph, found once and reused by every iteration and the vote.
//
// A block of similar boxes is tested as one, through its hull: against the hulls of superblocks,
// then those of their blocks, then their boxes. Only what is left gets an exact IoU, with the whole
// block at once.
#pragma once

#include "core/selection.h"
#include "cpu/simd.h"
#include "cpu/workspace.h"

namespace prae::cpu {
namespace {

// Bounds on a set of boxes. A single box is its own hull.
struct Hulls {
  Boxes boxes;
  Floats min_areas, max_areas;
  Ints first_groups, last_groups;

  // The lanes in which a box of each side may pass `filter` with the other.
  PRAE_INLINE u32 may_overlap(const Hulls& other, const OverlapFilter& filter) const {
    const Floats max_intersection =
        minimum(intersection(boxes, other.boxes), minimum(max_areas, other.max_areas));
    const Floats min_intersection = filter.get_min_intersection(min_areas + other.min_areas);
    return mask_greater(may_share_group(other) ? max_intersection : Floats{}, min_intersection);
  }

  PRAE_INLINE u32 may_overlap(const Hulls& other, const OrientedFilter& filter) const {
    const auto is_near = may_share_group(other) & (intersection(boxes, other.boxes) > 0.f);
    return mask_greater(is_near ? minimum(max_areas, other.max_areas) : Floats{},
                        filter.get_min_area(min_areas + other.min_areas));
  }

  PRAE_INLINE Ints may_share_group(const Hulls& other) const {
    return (first_groups <= other.last_groups) & (other.first_groups <= last_groups);
  }
};

PRAE_INLINE Hulls load(const HullColumns& hulls, int offset) {
  return {load(hulls.boxes, offset), load(hulls.min_areas + offset), load(hulls.max_areas + offset),
          load(hulls.first_groups + offset), load(hulls.last_groups + offset)};
}

struct Links {
  const float* ious;  // A vector for each link.
  const int* boxes;
  int size;
};

template <class Geometry>
class Linker {
 public:
  Linker(const ClusterProblem& problem, Candidates<Geometry>& candidates)
      : candidates_(candidates),
        blocks_(ceil_div(candidates.size, kLanes)),
        superblocks_(ceil_div(blocks_, kLanes)),
        filter_(problem, get_thresholds(problem).iou) {}

  int blocks() const { return blocks_; }

  void compute_hulls() const {
    const Candidates<Geometry> candidates = candidates_;
    // An inverted box's area may be negative and an overflowing one's NaN, and neither has an
    // overlap.
    for (int offset = 0; offset < candidates.size; offset += kLanes) {
      const auto boxes = load(candidates.boxes, offset);
      store(candidates.areas + offset, maximum(boxes.area(), Floats{}));
      if constexpr (Geometry::kIsOriented)
        store(candidates.bounds, offset, filter_.get_bounds(boxes));
    }
    merge_hulls(get_box_hulls(), candidates.size, candidates.block_hulls);
    merge_hulls(candidates.block_hulls, blocks_, candidates.superblock_hulls);
    candidates.link_starts[0] = 0;
  }

  // Valid until the next call.
  Links get_links(int block) const {
    const int start = candidates_.link_starts[minimum(block, candidates_.linked_blocks)];
    float* const ious = candidates_.link_ious + i64(start) * kLanes;
    int* const boxes = candidates_.link_boxes + start;
    if (block < candidates_.linked_blocks)
      return {ious, boxes, candidates_.link_starts[block + 1] - start};

    const int size = link(block, list_nearby(block), ious, boxes);
    if (block == candidates_.linked_blocks && start + size <= candidates_.link_capacity) {
      candidates_.link_starts[++candidates_.linked_blocks] = start + size;
    }
    return {ious, boxes, size};
  }

 private:
  PRAE_INLINE HullColumns get_box_hulls() const {
    return {candidates_.bounds, candidates_.areas, candidates_.groups};
  }

  // Writes one of `parents` for each vector of `children`.
  static void merge_hulls(const HullColumns children, int child_count, const HullColumns parents) {
    for (int offset = 0; offset < child_count; offset += kLanes) {
      const auto is_used = get_lane_indices() < child_count - offset;
      const auto read = [&](const auto* column) {
        const auto values = load(column + offset);
        return is_used ? values : splat<decltype(+values)>(column[offset]);
      };
      const auto reduce_min = [&](const auto* column) {
        return fold(read(column), [](auto a, auto b) { return minimum(a, b); })[0];
      };
      const auto reduce_max = [&](const auto* column) {
        return fold(read(column), [](auto a, auto b) { return maximum(a, b); })[0];
      };
      const int parent = offset / kLanes;
      parents.boxes.set(parent, {reduce_min(children.boxes.x1), reduce_min(children.boxes.y1),
                                 reduce_max(children.boxes.x2), reduce_max(children.boxes.y2)});
      parents.min_areas[parent] = reduce_min(children.min_areas);
      parents.max_areas[parent] = reduce_max(children.max_areas);
      parents.first_groups[parent] = reduce_min(children.first_groups);
      parents.last_groups[parent] = reduce_max(children.last_groups);
    }
  }

  // Lists the boxes that may overlap `block` in `nearby_boxes`, and returns their number.
  PRAE_INLINE int list_nearby(int block) const {
    const HullColumns& hulls = candidates_.block_hulls;
    const Hulls own{splat_box(hulls.boxes, block), splat<Floats>(hulls.min_areas[block]),
                    splat<Floats>(hulls.max_areas[block]), splat<Ints>(hulls.first_groups[block]),
                    splat<Ints>(hulls.last_groups[block])};
    const auto filter = filter_;
    // Descends one level. The copy of `children` stays in registers while `listed` is written.
    const auto list_children = [&](int parent_count, const auto& get_parent,
                                   const HullColumns children, int child_count,
                                   int* listed) __attribute__((always_inline)) {
      int count = append_all(
          listed, parent_count, [&](int n) { return get_parent(n) * kLanes; },
          [&](int n) { return own.may_overlap(load(children, get_parent(n) * kLanes), filter); });
      while (count && listed[count - 1] >= child_count) --count;  // The last vector's padding.
      return count;
    };
    int* const superblocks = candidates_.nearby_superblocks;
    int* const blocks = candidates_.nearby_blocks;
    int count = list_children(
        ceil_div(superblocks_, kLanes), [](int n) { return n; }, candidates_.superblock_hulls,
        superblocks_, superblocks);
    count = list_children(count, [&](int n) { return superblocks[n]; }, hulls, blocks_, blocks);
    return list_children(
        count, [&](int n) { return blocks[n]; }, get_box_hulls(), candidates_.size,
        candidates_.nearby_boxes);
  }

  PRAE_INLINE int link(int block, int nearby_count, float* ious, int* boxes) const {
    const Candidates<Geometry> candidates = candidates_;
    const int offset = block * kLanes;
    const auto own = load(candidates.boxes, offset);
    const Floats areas = load(candidates.areas + offset),
                 min_iou = splat<Floats>(filter_.min_iou());
    const Ints groups = load(candidates.groups + offset),
               precedences = load(candidates.precedences + offset);
    int size = 0;
    // In two passes, so that no store address depends on a division: see `append_all`.
    for (int first = 0; first < nearby_count; first += 64) {
      const int* const others = candidates.nearby_boxes + first;
      Floats overlaps[64];
      u64 linked = 0;
      for (int n = minimum(nearby_count - first, 64) - 1; n >= 0; --n) {
        const int other = others[n];
        const Floats overlap = iou(own, areas, splat_box(candidates.boxes, other),
                                   splat<Floats>(candidates.areas[other]));
        const auto related =
            (groups == candidates.groups[other]) & (precedences != candidates.precedences[other]);
        overlaps[n] = related ? overlap : Floats{};
        linked = 2 * linked + (mask_greater(overlaps[n], min_iou) != 0);
      }
      for_each_bit(linked, [&](int n) {
        store(ious + i64(size) * kLanes, overlaps[n]);
        boxes[size++] = others[n];
      });
    }
    return size;
  }

  Candidates<Geometry>& candidates_;
  const int blocks_, superblocks_;
  const typename Geometry::Filter filter_;
};

}  // namespace
}  // namespace prae::cpu
