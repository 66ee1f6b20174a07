#include "cuda/plan.h"

#include <algorithm>
#include <climits>

#include "core/arena.h"
#include "core/attributes.h"

namespace prae::cuda {
namespace {

void check_size(const char* name, int value, int min_value, int max_value) {
  if (value < min_value || value > max_value || (value & (value - 1))) {
    throw_invalid_argument(name, " must be a power of two from ", min_value, " to ", max_value,
                           ", not ", value);
  }
}

void check_tuning(const Tuning& tuning) {
  check_size("tile_anchors", tuning.tile_anchors, kWarp, kMaxTileAnchors);
  check_size("select_threads", tuning.select_threads, kMinThreads, kMaxSelectThreads);
  check_size("cluster_threads", tuning.cluster_threads, kMinThreads, kMaxThreads);
  check_size("spread_threads", tuning.spread_threads, kWarp, kMaxThreads);
  check_size("spread_blocks", tuning.spread_blocks, 1, 1 << 16);
  check_size("few_candidates", tuning.few_candidates, 1, kMaxBlockCandidates);
  check_size("team_lanes", tuning.team_lanes, kMaxBlockCandidates / kNeighborMaskBits, kWarp);
  check_size("unsorted_candidates", tuning.unsorted_candidates, 1, kMaxCandidates);
  // Each pair of the single-block path has a bit in some thread's mask.
  if (tuning.few_candidates * tuning.few_candidates > tuning.cluster_threads * kNeighborMaskBits) {
    throw_invalid_argument("few_candidates ", tuning.few_candidates,
                           " is too high for cluster_threads ", tuning.cluster_threads);
  }
}

std::vector<Launch> plan_launches(const ClusterArguments& arguments, const Tuning& tuning) {
  const ClusterProblem& problem = arguments.problem;
  if (problem.batch == 0) return {};
  std::vector<Launch> launches;
  launches.reserve(3 + problem.iterations);
  if (arguments.tile_count > 0) {
    const Kernel select = problem.head.half ? Kernel::kSelectHalf : Kernel::kSelectFloat;
    launches.push_back({select, arguments.tile_count, tuning.select_threads});
  }
  launches.push_back({Kernel::kCluster, 1, tuning.cluster_threads});
  if (problem.max_candidates > arguments.single_block_limit) {
    const int useful_blocks = ceil_div(problem.max_candidates, tuning.spread_threads / kWarp);
    const int blocks = std::min(useful_blocks, ceil_div(tuning.spread_blocks, problem.batch));
    for (int iteration = 0; iteration < problem.iterations; ++iteration) {
      launches.push_back({Kernel::kPropagate, blocks, tuning.spread_threads, iteration});
    }
    launches.push_back({Kernel::kReport, blocks, tuning.spread_threads});
  }
  if (problem.head.is_oriented()) {
    for (Launch& launch : launches)
      launch.kernel = Kernel(int(Kernel::kOrientedSelectFloat) + int(launch.kernel));
  }
  for (size_t n = 1; n < launches.size(); ++n) launches[n].is_dependent = tuning.dependent_launch;
  return launches;
}

}  // namespace

Plan<ClusterArguments> plan(const ClusterProblem& problem, void* workspace, const Tuning& tuning) {
  check_tuning(tuning);
  const Head& head = problem.head;
  ClusterArguments arguments{};
  arguments.problem = problem;
  arguments.single_block_limit = std::min(tuning.few_candidates, problem.max_candidates);
  arguments.unsorted_limit = tuning.unsorted_candidates;
  arguments.max_team_shift = __builtin_ctz(tuning.team_lanes);
  arguments.tile_shift = __builtin_ctz(tuning.tile_anchors);
  arguments.tile_capacity = tuning.tile_anchors;
  for (int n = 0; n < head.num_levels; ++n) {
    arguments.tile_count += ceil_div(head.levels[n].anchors, tuning.tile_anchors);
    arguments.level_end_tiles[n] = arguments.tile_count;
  }
  if (problem.multi_label) {
    arguments.tile_capacity =
        std::min(tuning.tile_anchors * head.num_classes, problem.max_candidates);
  }
  if (i64(arguments.tile_count) * arguments.tile_capacity > INT_MAX) {
    throw_invalid_argument("max_candidates is too high for ", head.num_anchors,
                           " anchors on a GPU");
  }

  Arena arena(workspace);
  const i64 batch = problem.batch, slot_count = batch * problem.max_candidates;
  const bool reaches_zeta = problem.iterations > problem.max_suppressions;
  const auto allocate_boxes = [&](i64 count) -> void* {
    if (head.is_oriented()) return arena.allocate<OrientedBox>(count);
    return arena.allocate<Box>(count);
  };
  arguments.summaries = arena.allocate<TileSummary>(batch * arguments.tile_count);
  arguments.tile_keys = arena.allocate<u64>(batch * arguments.tile_count * arguments.tile_capacity);
  arguments.anchor_boxes = allocate_boxes(batch * head.num_anchors);
  arguments.listed_keys = arena.allocate<u64>(slot_count * kListCapacityFactor);
  arguments.chosen_keys = arena.allocate<u64>(slot_count);
  arguments.suppressors =
      reaches_zeta ? arena.allocate<u64>(slot_count * problem.iterations) : nullptr;
  arguments.candidates = {arena.allocate<u64>(slot_count),
                          allocate_boxes(slot_count),
                          arena.allocate<int>(slot_count),
                          arena.allocate<float>(slot_count),
                          arena.allocate<float>(slot_count),
                          arena.allocate<int>(slot_count),
                          nullptr};
  arguments.indexes = arena.allocate<SpatialIndex>(batch);
  return {arguments, plan_launches(arguments, tuning), arena.get_required_bytes()};
}

Plan<MergeArguments> plan(const MergeProblem& problem, void* workspace, const Tuning& tuning) {
  check_tuning(tuning);
  Arena arena(workspace);
  const i64 size = i64(problem.batch) * problem.members * problem.rows_per_member;
  const MergeArguments arguments{problem,
                                 arena.allocate<u64>(size),
                                 arena.allocate<u64>(size),
                                 arena.allocate<int>(size),
                                 arena.allocate<int>(size),
                                 arena.allocate<float>(size),
                                 arena.allocate<Box>(size)};
  std::vector<Launch> launches;
  if (problem.batch > 0) launches.push_back({Kernel::kMerge, 1, tuning.cluster_threads});
  return {arguments, launches, arena.get_required_bytes()};
}

}  // namespace prae::cuda
