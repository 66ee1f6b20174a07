// The shipped launcher and kernels, compiled as plain C++.
#include "core/geometry.h"

// Each test of a pair of boxes asks for this once, so the tests can count them.
extern "C" {
__attribute__((visibility("default"))) long long prae_shim_pair_tests = 0;
}
#define may_overlap(a, b) may_overlap((++prae_shim_pair_tests, a), b)
#include "cuda/launch.cu"

extern "C" __attribute__((visibility("default"))) int prae_shim_get_argument_size(bool is_merge) {
  return is_merge ? sizeof(prae::cuda::MergeArguments) : sizeof(prae::cuda::ClusterArguments);
}

// For the mock of the CUDA driver, which has the bytes of the plan's arguments.
extern "C" __attribute__((visibility("default"))) void prae_shim_launch(void (*kernel)(),
                                                                        bool is_merge,
                                                                        const void* bytes,
                                                                        int iteration, int blocks,
                                                                        int batch, int threads) {
  const auto run = [&](auto arguments) {
    memcpy(&arguments, bytes, sizeof arguments);
    const auto typed = reinterpret_cast<void (*)(decltype(arguments), int)>(kernel);
    shim::run_grid(dim3(blocks, batch), threads, [&] { typed(arguments, iteration); });
  };
  is_merge ? run(prae::cuda::MergeArguments{}) : run(prae::cuda::ClusterArguments{});
}
