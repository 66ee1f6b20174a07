// Which kernels run, on which grids. TensorRT, ONNX Runtime and CuPy all follow this plan.
#pragma once

#include <vector>

#include "cuda/arguments.h"

namespace prae::cuda {

// `make gpu-check` sweeps these powers of two. Results do not depend on them.
struct Tuning {
  int tile_anchors = 64;
  int select_threads = 256;
  int cluster_threads = 1024;
  int spread_threads = 256;       // For the multi-block kernels.
  int spread_blocks = 512;        // Likewise, over the whole batch.
  int few_candidates = 256;       // Up to this many, one block finishes the image.
  int team_lanes = 8;             // The most lanes for one candidate in that block.
  int unsorted_candidates = 256;  // Up to this many, all pairs are tested, with no spatial index.
  // Needs compute capability 9.0. Off until it has run on a GPU: the shim does not model it.
  bool dependent_launch = false;
};

enum class Kernel {
  kSelectFloat,
  kSelectHalf,
  kCluster,
  kPropagate,
  kReport,
  kOrientedSelectFloat,
  kOrientedSelectHalf,
  kOrientedCluster,
  kOrientedPropagate,
  kOrientedReport,
  kMerge,
};

constexpr const char* kKernelNames[] = {"prae_select_float",
                                        "prae_select_half",
                                        "prae_cluster",
                                        "prae_propagate",
                                        "prae_report",
                                        "prae_oriented_select_float",
                                        "prae_oriented_select_half",
                                        "prae_oriented_cluster",
                                        "prae_oriented_propagate",
                                        "prae_oriented_report",
                                        "prae_merge"};

// These have no work for an image with at most `single_block_limit` candidates.
inline bool is_multi_block(Kernel kernel) {
  return kernel == Kernel::kPropagate || kernel == Kernel::kReport ||
         kernel == Kernel::kOrientedPropagate || kernel == Kernel::kOrientedReport;
}

// The kernel is called as kernel<<<(blocks, batch), threads>>>(arguments, iteration).
struct Launch {
  Kernel kernel;
  int blocks, threads, iteration = 0;
  bool is_dependent = false;  // May be scheduled early: see `wait_for_previous_kernel`.
};

template <class Arguments>
struct Plan {
  Arguments arguments;
  std::vector<Launch> launches;
  u64 workspace_bytes;  // Never less for more anchors or a larger batch.
};

// With a null workspace, only `workspace_bytes` is valid. The workspace needs no initialization.
Plan<ClusterArguments> plan(const ClusterProblem& problem, void* workspace, const Tuning& = {});
Plan<MergeArguments> plan(const MergeProblem& problem, void* workspace, const Tuning& = {});

}  // namespace prae::cuda
