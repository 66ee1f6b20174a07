// The CUDA driver calls that launch CuPy's compiled kernels. They are declared here, so that the
// module builds without CUDA's headers; `tests/native/cuda_driver_check.cpp` compares the layouts.
#pragma once

#include <functional>
#include <stdexcept>
#include <string>

#include "cuda/plan.h"

namespace prae::python {

// CUlaunchAttribute.
struct LaunchAttribute {
  static constexpr int kProgrammaticStreamSerialization = 6;

  int id;
  alignas(8) int value[16];
};

// CUlaunchConfig.
struct LaunchConfig {
  unsigned grid[3], block[3], shared_bytes;
  u64 stream;
  LaunchAttribute* attributes;
  unsigned attribute_count;
};

// Calls into the driver library, which Python has loaded.
class KernelLauncher {
 public:
  // `get_symbol(name)` returns a driver function's address. `kernels` has a CUfunction of `device`
  // for each `cuda::Kernel`, or 0 for one that is never launched.
  KernelLauncher(const std::function<u64(const char*)>& get_symbol, std::vector<u64> kernels,
                 int device, bool supports_dependent_launch)
      : kernels_(std::move(kernels)),
        device_(device),
        supports_dependent_launch_(supports_dependent_launch) {
    const auto resolve = [&](auto& function, const char* name) {
      function = reinterpret_cast<std::decay_t<decltype(function)>>(get_symbol(name));
    };
    resolve(launch_kernel_, "cuLaunchKernelEx");
    resolve(synchronize_stream_, "cuStreamSynchronize");
    resolve(get_context_, "cuCtxGetCurrent");
    resolve(set_context_, "cuCtxSetCurrent");
    resolve(retain_primary_context_, "cuDevicePrimaryCtxRetain");
    resolve(get_error_name_, "cuGetErrorName");
  }

  // Enqueues `plan.launches[begin:end]`.
  template <class Arguments>
  void launch(cuda::Plan<Arguments>& plan, size_t begin, size_t end, u64 stream) const {
    ensure_context();
    LaunchAttribute attribute{LaunchAttribute::kProgrammaticStreamSerialization, {1}};
    for (size_t n = begin; n < end; ++n) {
      cuda::Launch& launch = plan.launches[n];
      const LaunchConfig config{
          {unsigned(launch.blocks), unsigned(plan.arguments.problem.batch), 1},
          {unsigned(launch.threads), 1, 1},
          0,
          stream,
          &attribute,
          supports_dependent_launch_ && launch.is_dependent};
      void* parameters[] = {&plan.arguments, &launch.iteration};
      check_result(launch_kernel_(&config, kernels_.at(int(launch.kernel)), parameters, nullptr),
                   cuda::kKernelNames[int(launch.kernel)]);
    }
  }

  void synchronize(u64 stream) const {
    check_result(synchronize_stream_(stream), "cuStreamSynchronize");
  }

 private:
  // A new thread has no context until the runtime API needs one.
  void ensure_context() const {
    void* context = nullptr;
    check_result(get_context_(&context), "cuCtxGetCurrent");
    if (context) return;
    check_result(retain_primary_context_(&context, device_), "cuDevicePrimaryCtxRetain");
    check_result(set_context_(context), "cuCtxSetCurrent");
  }

  void check_result(int result, const char* operation) const {
    if (result == 0) return;
    const char* name = nullptr;
    get_error_name_(result, &name);
    throw std::runtime_error(std::string(operation) + ": " +
                             (name ? name : std::to_string(result)));
  }

  int (*launch_kernel_)(const LaunchConfig*, u64 function, void** parameters, void** extra);
  int (*synchronize_stream_)(u64 stream);
  int (*get_context_)(void** context);
  int (*set_context_)(void* context);
  int (*retain_primary_context_)(void** context, int device);
  int (*get_error_name_)(int result, const char** name);
  std::vector<u64> kernels_;
  int device_;
  bool supports_dependent_launch_;
};

}  // namespace prae::python
