// The kernels for oriented boxes. In a separate file, CuPy compiles them only if they are used.
#pragma once

#include "cuda/stages.cuh"

namespace prae::cuda {

PRAE_KERNEL(prae_oriented_select_float, kMaxSelectThreads, ClusterArguments) {
  run_select<float, Oriented>(arguments);
}

PRAE_KERNEL(prae_oriented_select_half, kMaxSelectThreads, ClusterArguments) {
  run_select<Half, Oriented>(arguments);
}

PRAE_KERNEL(prae_oriented_cluster, kMaxThreads, ClusterArguments) {
  run_cluster<Oriented>(arguments);
}

PRAE_KERNEL(prae_oriented_propagate, kMaxThreads, ClusterArguments) {
  run_propagate<Oriented>(arguments, iteration);
}

PRAE_KERNEL(prae_oriented_report, kMaxThreads, ClusterArguments) {
  run_report<Oriented>(arguments);
}

}  // namespace prae::cuda
