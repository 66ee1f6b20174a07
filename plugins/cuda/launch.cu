#include <cuda_runtime.h>

#include <stdexcept>
#include <string>

#include "cuda/kernels.cuh"
#include "cuda/launch.h"
#include "cuda/oriented_kernels.cuh"

namespace prae::cuda {
namespace {

void check_error(cudaError_t error, Kernel kernel) {
  if (error != cudaSuccess) {
    throw std::runtime_error(std::string(kKernelNames[int(kernel)]) + ": " +
                             cudaGetErrorString(error));
  }
}

// Code for an older architecture lacks `wait_for_previous_kernel`, even when a newer GPU runs it.
bool supports_dependent_launch() {
  cudaFuncAttributes attributes;
  check_error(cudaFuncGetAttributes(&attributes, prae_cluster), Kernel::kCluster);
  return attributes.ptxVersion >= 90;
}

template <class Arguments>
void launch_kernel(void (*kernel)(Arguments, int), const Launch& launch, const Arguments& arguments,
                   void* stream, bool allows_dependent_launch) {
  cudaLaunchAttribute attribute{};
  attribute.id = cudaLaunchAttributeProgrammaticStreamSerialization;
  attribute.val.programmaticStreamSerializationAllowed = 1;
  cudaLaunchConfig_t config{};
  config.gridDim = dim3(launch.blocks, arguments.problem.batch);
  config.blockDim = dim3(launch.threads);
  config.stream = static_cast<cudaStream_t>(stream);
  config.attrs = &attribute, config.numAttrs = allows_dependent_launch && launch.is_dependent;
  check_error(cudaLaunchKernelEx(&config, kernel, arguments, launch.iteration), launch.kernel);
}

}  // namespace

void launch(const ClusterProblem& problem, void* workspace, void* stream, const Tuning& tuning) {
  // In the order of `Kernel`.
  void (*const kernels[])(ClusterArguments, int) = {prae_select_float,
                                                    prae_select_half,
                                                    prae_cluster,
                                                    prae_propagate,
                                                    prae_report,
                                                    prae_oriented_select_float,
                                                    prae_oriented_select_half,
                                                    prae_oriented_cluster,
                                                    prae_oriented_propagate,
                                                    prae_oriented_report};
  const auto planned = plan(problem, workspace, tuning);
  const bool allows_dependent_launch = tuning.dependent_launch && supports_dependent_launch();
  for (const Launch& kernel_launch : planned.launches) {
    launch_kernel(kernels[int(kernel_launch.kernel)], kernel_launch, planned.arguments, stream,
                  allows_dependent_launch);
  }
}

void launch(const MergeProblem& problem, void* workspace, void* stream, const Tuning& tuning) {
  const auto planned = plan(problem, workspace, tuning);
  for (const Launch& kernel_launch : planned.launches) {
    launch_kernel(prae_merge, kernel_launch, planned.arguments, stream, false);
  }
}

}  // namespace prae::cuda
