// The kernels for upright boxes. nvcc, NVRTC (for CuPy) and the tests' CPU shim all compile them.
#pragma once

#include "cuda/merge.cuh"
#include "cuda/stages.cuh"

namespace prae::cuda {

PRAE_KERNEL(prae_select_float, kMaxSelectThreads, ClusterArguments) {
  run_select<float, Upright>(arguments);
}

PRAE_KERNEL(prae_select_half, kMaxSelectThreads, ClusterArguments) {
  run_select<Half, Upright>(arguments);
}

PRAE_KERNEL(prae_cluster, kMaxThreads, ClusterArguments) { run_cluster<Upright>(arguments); }

PRAE_KERNEL(prae_propagate, kMaxThreads, ClusterArguments) {
  run_propagate<Upright>(arguments, iteration);
}

PRAE_KERNEL(prae_report, kMaxThreads, ClusterArguments) { run_report<Upright>(arguments); }

PRAE_KERNEL(prae_merge, kMaxThreads, MergeArguments) { Merger(arguments).run(); }

}  // namespace prae::cuda
