// The kernels' arguments: the problem and its workspace. Arrays have the batch outermost.
#pragma once

#include "core/geometry.h"
#include "core/problem.h"

namespace prae::cuda {

constexpr int kWarp = 32;
constexpr int kMinThreads = 256;  // A thread for each radix digit or bucket.
constexpr int kMaxThreads = 1024;
constexpr int kMaxSelectThreads = 512;
constexpr int kMaxTileAnchors = 256;
constexpr int kBuckets = 256;
constexpr int kCells = 2048;
constexpr int kMaxBlockCandidates = 256;  // The capacity of the single-block path.
constexpr int kNeighborMaskBits = 64;
constexpr int kListCapacityFactor = 4;  // `listed_keys` holds this many times `max_candidates`.

struct TileSummary {
  int candidates, faults;
};

// A spatial index of one image's candidates. Each bucket of groups has a grid over the box centers,
// with a cell count proportional to its size.
struct SpatialIndex {
  int candidate_count;  // 0 if the single-block path has finished the image.
  int detection_count;
  float left, top, x_scale, y_scale;  // Map a center to 0..1.
  int first_cells[kBuckets + 1];
  int cell_starts[kCells + 1];
};

// One image's candidates. A *slot* is an index into these arrays.
template <class Geometry>
struct Candidates {
  u64* keys;
  typename Geometry::Box* boxes;
  int* groups;
  float *scores, *next_scores;
  int* detection_slots;  // Of those whose final score passes its threshold, in arbitrary order.
  int* detection_count;
};

// The arguments serve both geometries, so each kernel casts their boxes to its own type.
struct AnyGeometry {
  using Box = void;
};

struct ClusterArguments {
  // A *tile* is the 2^tile_shift anchors that one block selects from. Each has its own
  // `tile_capacity` keys, so no counter has to be zeroed before the first kernel.
  int tile_count, tile_shift, tile_capacity;
  int single_block_limit, unsorted_limit, max_team_shift;  // See `Tuning`.
  TileSummary* summaries;
  u64* tile_keys;
  AnyGeometry::Box* anchor_boxes;  // Only the selected anchors' are decoded.
  SpatialIndex* indexes;
  u64* suppressors;                    // [iterations, max_candidates], if ζ can be reached.
  u64 *listed_keys, *chosen_keys;      // Before and after the cut at `max_candidates`.
  Candidates<AnyGeometry> candidates;  // `detection_count` is in `indexes`.
  int level_end_tiles[kMaxLevels];
  ClusterProblem problem;  // Last: its unused levels then follow all that the kernels read.
};

// By slot: the boxes in order of class, then of descending score.
struct MergeArguments {
  MergeProblem problem;
  u64* keys_by_position;
  u64* keys;
  int* class_ends;  // In a class's first slot, the slot after its last; elsewhere 0.
  int* joined;
  float* group_scores;
  Box* group_boxes;
};

static_assert(sizeof(ClusterArguments) + sizeof(int) <= 4096, "too large for a kernel's arguments");

}  // namespace prae::cuda
