// Enough of CUDA to run the shipped kernels on the CPU, with a fiber for each thread.
//
// Blocks run one at a time, and they and their threads in a shuffled order, so a missing barrier
// changes the result. The GPU's memory ordering is not modelled.
#pragma once

#include <cstdlib>
#include <cstring>
#include <functional>

#define __device__
#define __global__
#define __grid_constant__
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __shared__ static

struct dim3 {
  unsigned x, y, z;
  dim3(unsigned x = 1, unsigned y = 1, unsigned z = 1) : x(x), y(y), z(z) {}
};

extern dim3 threadIdx, blockIdx, blockDim, gridDim;

namespace shim {

void seed(unsigned value);
void run_grid(dim3 grid, dim3 block, const std::function<void()>& kernel);
void sync_block();
// Waits for the whole warp, and returns every lane's value.
const int* exchange_in_warp(unsigned mask, int value);

template <class T, class Update>
T atomic(T* address, const Update& update) {
  const T old = *address;
  *address = update(old);
  return old;
}

}  // namespace shim

inline void __syncthreads() { shim::sync_block(); }
inline void __threadfence() {}
inline void __syncwarp(unsigned mask = ~0u) { shim::exchange_in_warp(mask, 0); }

inline int __shfl_xor_sync(unsigned mask, int value, int step) {
  const int* lanes = shim::exchange_in_warp(mask, value);
  return lanes[threadIdx.x % 32 ^ step];
}

inline int __shfl_up_sync(unsigned mask, int value, unsigned step) {
  const int* lanes = shim::exchange_in_warp(mask, value);
  return threadIdx.x % 32 >= step ? lanes[threadIdx.x % 32 - step] : value;
}

inline unsigned __ballot_sync(unsigned mask, bool vote) {
  const int* lanes = shim::exchange_in_warp(mask, vote);
  unsigned votes = 0;
  for (int lane = 0; lane < 32; ++lane) votes |= unsigned(lanes[lane]) << lane;
  return votes;
}

inline int __clz(int bits) { return bits ? __builtin_clz(bits) : 32; }
inline int __ffs(int bits) { return __builtin_ffs(bits); }
inline int __ffsll(long long bits) { return __builtin_ffsll(bits); }

template <class Integer>
Integer atomicAdd(Integer* address, Integer value) {
  return shim::atomic(address, [=](Integer old) { return old + value; });
}
inline int atomicOr(int* address, int value) {
  return shim::atomic(address, [=](int old) { return old | value; });
}
inline unsigned long long atomicMax(unsigned long long* address, unsigned long long value) {
  return shim::atomic(address, [=](auto old) { return old > value ? old : value; });
}

using cudaStream_t = struct CUstream_st*;
enum cudaError_t { cudaSuccess, cudaErrorInvalidConfiguration };
enum cudaMemcpyKind { cudaMemcpyDefault };

enum cudaLaunchAttributeID { cudaLaunchAttributeProgrammaticStreamSerialization = 6 };

struct cudaLaunchAttribute {
  cudaLaunchAttributeID id;
  struct {
    int programmaticStreamSerializationAllowed;
  } val;
};

struct cudaLaunchConfig_t {
  dim3 gridDim, blockDim;
  cudaStream_t stream;
  cudaLaunchAttribute* attrs;
  unsigned numAttrs;
};

struct cudaFuncAttributes {
  int ptxVersion;
};

template <class Kernel>
cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* attributes, Kernel*) {
  attributes->ptxVersion = 0;
  return cudaSuccess;
}

inline const char* cudaGetErrorString(cudaError_t) { return "invalid configuration argument"; }

template <class... Parameters, class... Arguments>
cudaError_t cudaLaunchKernelEx(const cudaLaunchConfig_t* config, void (*kernel)(Parameters...),
                               const Arguments&... arguments) {
  const dim3 grid = config->gridDim, block = config->blockDim;
  if (!grid.x || !grid.y || grid.y > 65535 || !block.x || block.x > 1024 || block.x % 32) {
    return cudaErrorInvalidConfiguration;
  }
  shim::run_grid(grid, block, [&] { kernel(arguments...); });
  return cudaSuccess;
}

inline cudaError_t cudaMalloc(void** address, size_t bytes) {
  *address = std::malloc(bytes);
  return cudaSuccess;
}
inline cudaError_t cudaFree(void* address) {
  std::free(address);
  return cudaSuccess;
}
inline cudaError_t cudaMemset(void* address, int byte, size_t bytes) {
  std::memset(address, byte, bytes);
  return cudaSuccess;
}
inline cudaError_t cudaMemcpy(void* to, const void* from, size_t bytes, cudaMemcpyKind) {
  if (bytes) std::memcpy(to, from, bytes);
  return cudaSuccess;
}
