// The arrays of one image's CP-Cluster, and the vector loops that fill them.
#pragma once

#include "core/geometry.h"
#include "cpu/columns.h"

namespace prae::cpu {

// The widest vector, by which arrays are padded.
constexpr int kPadding = 16;

// The bounds of sets of boxes: see `Hulls`.
struct HullColumns {
  BoxColumns boxes;
  float *min_areas, *max_areas;
  int *first_groups, *last_groups;

  PRAE_INLINE HullColumns(Arena& arena, i64 count)
      : boxes(arena, count),
        min_areas(arena.allocate<float>(count)),
        max_areas(arena.allocate<float>(count)),
        first_groups(arena.allocate<int>(count)),
        last_groups(arena.allocate<int>(count)) {}
  // Each box as its own hull.
  PRAE_INLINE HullColumns(const BoxColumns& boxes, float* areas, int* groups)
      : boxes(boxes),
        min_areas(areas),
        max_areas(areas),
        first_groups(groups),
        last_groups(groups) {}
};

template <class Geometry>
struct Selection {
  // Once it holds more keys than this, the lowest are dropped.
  int capacity;
  u64 *keys, *scratch_keys;
  Columns<typename Geometry::Box> anchor_boxes;  // Only the selected anchors' are decoded.
  u32* hit_masks;
  int* listed;
  float cutoff = 0;  // Once keys have been dropped, a score must exceed this.
  int size = 0, faults = 0;
  i64 total = 0;

  PRAE_INLINE Selection(Arena& arena, const ClusterProblem& problem)
      : capacity(2 * problem.max_candidates + 4096),
        keys(arena.allocate<u64>(capacity + kPadding * (problem.head.num_classes + 1))),
        scratch_keys(arena.allocate<u64>(capacity + kPadding * (problem.head.num_classes + 1))),
        anchor_boxes(arena, problem.head.num_anchors + kPadding),
        hit_masks(arena.allocate<u32>(problem.head.num_anchors + kPadding)),
        listed(arena.allocate<int>(problem.head.num_anchors + kPadding)) {}
};

// The candidates, arranged so that each *block* of one vector's width holds similar boxes.
template <class Geometry>
struct Candidates {
  int capacity, size = 0;
  Columns<typename Geometry::Box> boxes;
  BoxColumns bounds;  // Those of neighbors intersect. Upright boxes are their own bounds.
  float *areas, *initial_scores, *scores, *next_scores;
  int *groups, *precedences;
  int* suppressors;                // [iterations, capacity]
  int* rows;                       // Each candidate's row of the output, or -1.
  typename Geometry::Vote* votes;  // By row.
  Support* supports;

  // A *superblock* is one vector's width of blocks.
  HullColumns block_hulls, superblock_hulls;

  // A *link* is a block's IoUs with one box. Blocks whose links do not fit are recomputed in each
  // pass: 3,840 identical boxes would otherwise take 59 MB.
  int link_capacity, linked_blocks = 0;
  float* link_ious;
  int *link_boxes, *link_starts;
  int *nearby_superblocks, *nearby_blocks, *nearby_boxes;

  PRAE_INLINE Candidates(Arena& arena, const ClusterProblem& problem, int count)
      : capacity(count + 2 * kPadding),
        size(count),
        boxes(arena, capacity),
        bounds(allocate_bounds(arena)),
        areas(arena.allocate<float>(capacity)),
        initial_scores(arena.allocate<float>(capacity)),
        scores(arena.allocate<float>(capacity)),
        next_scores(arena.allocate<float>(capacity)),
        groups(arena.allocate<int>(capacity)),
        precedences(arena.allocate<int>(capacity)),
        suppressors(arena.allocate<int>(i64(capacity) * problem.iterations)),
        rows(arena.allocate<int>(capacity)),
        votes(arena.allocate<typename Geometry::Vote>(minimum(count, problem.max_detections))),
        supports(arena.allocate<Support>(minimum(count, problem.max_detections))),
        block_hulls(arena, capacity / 4 + kPadding),
        superblock_hulls(arena, capacity / 16 + kPadding),
        link_capacity(12 * capacity),
        link_ious(arena.allocate<float>(i64(link_capacity + capacity) * kPadding)),
        link_boxes(arena.allocate<int>(link_capacity + capacity)),
        link_starts(arena.allocate<int>(capacity / 4 + 2)),
        nearby_superblocks(arena.allocate<int>(capacity / 16 + 2 * kPadding)),
        nearby_blocks(arena.allocate<int>(capacity / 4 + 2 * kPadding)),
        nearby_boxes(arena.allocate<int>(capacity)) {}

 private:
  PRAE_INLINE BoxColumns allocate_bounds([[maybe_unused]] Arena& arena) const {
    if constexpr (Geometry::kIsOriented) {
      return {arena, capacity};
    } else {
      return boxes;
    }
  }
};

template <class Geometry>
struct GeometryLoops {
  void (*select)(const ClusterProblem&, int image, Selection<Geometry>&);
  void (*propagate)(const ClusterProblem&, Candidates<Geometry>&);
  void (*vote)(const ClusterProblem&, Candidates<Geometry>&);
};

// Compiled once for each instruction set, from `loops.cpp`.
struct Loops : GeometryLoops<Upright>, GeometryLoops<Oriented> {
  const char* name;
};

}  // namespace prae::cpu
