// How a problem runs on each execution provider.
#pragma once

#include "cpu/run.h"
#include "onnxruntime/unwrap.h"

#ifdef PRAE_WITH_CUDA
#include <cuda_runtime.h>

#include <mutex>

#include "cuda/launch.h"
#endif

namespace prae::ort {

struct CpuProvider {
  static constexpr const char* kName = "CPUExecutionProvider";

  template <class Problem>
  void run(const Api&, KernelContext*, const Problem& problem) {
    cpu::run(problem);
  }
};

#ifdef PRAE_WITH_CUDA
class CudaProvider {
 public:
  static constexpr const char* kName = "CUDAExecutionProvider";

  template <class Problem>
  void run(const Api& api, KernelContext* context, const Problem& problem) {
    void* stream;
    check(api, api.KernelContext_GetGPUComputeStream(context, &stream));
    // Held through the launches, so that two runs on one stream do not interleave their kernels.
    const std::lock_guard<std::mutex> lock(mutex_);
    cuda::launch(problem, workspaces_[stream].reserve(cuda::workspace_bytes(problem)), stream);
  }

 private:
  // Allocates only when the shapes grow, which ends before ONNX Runtime captures a CUDA graph.
  class Workspace {
   public:
    void* reserve(u64 bytes) {
      if (bytes > bytes_) {
        // Smaller earlier blocks are kept, since a captured graph may still use one.
        const u64 grown = maximum(bytes, bytes_ + bytes_ / 2);
        void* block;
        if (const cudaError_t error = cudaMalloc(&block, grown)) {
          throw std::runtime_error(cudaGetErrorString(error));
        }
        blocks_.emplace_back(block, cudaFree);
        bytes_ = grown;
      }
      return blocks_.back().get();
    }

   private:
    std::vector<std::unique_ptr<void, cudaError_t (*)(void*)>> blocks_;
    u64 bytes_ = 0;
  };

  std::mutex mutex_;
  std::map<void*, Workspace> workspaces_;
};
#endif

}  // namespace prae::ort
