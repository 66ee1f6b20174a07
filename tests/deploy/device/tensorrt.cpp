// A mock of the GPU: the CUDA calls of the runner, and TensorRT's execution of a plan from
// mock_trtexec.py. The plugin registry is the real one, from TensorRT's lean runtime.

#include <NvInferRuntime.h>
#include <dlfcn.h>

#include <cstdlib>
#include <cstring>
#include <fstream>
#include <map>
#include <sstream>
#include <string>
#include <vector>

namespace {

using namespace nvinfer1;

#include "unimplemented.h"  // From installation.py: every pure virtual function, as an abort.

bool are_nvidia_plugins_registered = false;

struct Tensor {
  bool is_input;
  int type;
  size_t item_size;
  Dims shape;
};

struct Plan {
  std::string model;
  bool needs_plugin;
  int64_t min_batch, max_batch;
  std::vector<std::string> names;
  std::map<std::string, Tensor> tensors;

  Dims get_shape(const std::string& name, int64_t batch) const {
    Dims shape = tensors.at(name).shape;
    if (shape.d[0] < 0) shape.d[0] = batch;
    return shape;
  }
};

template <class Interface, class Implementation>
struct Handle : Interface {
  template <class... Arguments>
  explicit Handle(Arguments... arguments) : implementation(arguments...) {
    this->mImpl = &implementation;
  }
  Implementation implementation;
};

struct Context : UnimplementedVExecutionContext {
  explicit Context(const Plan& plan) : plan(plan) {}

  bool setInputShape(const char*, const Dims& shape) noexcept override {
    batch = shape.d[0];
    return plan.min_batch <= batch && batch <= plan.max_batch;
  }
  Dims getTensorShape(const char* name) const noexcept override {
    return plan.get_shape(name, batch);
  }
  bool setTensorAddress(const char* name, void* address) noexcept override {
    addresses[name] = static_cast<char*>(address);
    is_computed = false;
    return true;
  }
  bool enqueueV3(cudaStream_t) noexcept override {
    if (addresses.size() != plan.names.size()) return false;
    if (is_computed) return true;
    for (const std::string& name : plan.names) {
      if (plan.tensors.at(name).is_input) {
        std::ofstream(plan.model + "." + name).write(addresses[name], get_size(name));
      }
    }
    if (std::system(("trtexec --execute=" + plan.model).c_str())) return false;
    for (const std::string& name : plan.names) {
      if (!std::ifstream(plan.model + "." + name).read(addresses[name], get_size(name))) {
        return false;
      }
    }
    return is_computed = true;
  }
  size_t get_size(const std::string& name) const {
    const Dims shape = plan.get_shape(name, batch);
    size_t size = plan.tensors.at(name).item_size;
    for (int axis = 0; axis < shape.nbDims; ++axis) size *= shape.d[axis];
    return size;
  }

  Plan plan;
  int64_t batch = -1;
  bool is_computed = false;
  std::map<std::string, char*> addresses;
};

struct Engine : UnimplementedVCudaEngine {
  explicit Engine(const Plan& plan) : plan(plan) {}

  IExecutionContext* createExecutionContext(ExecutionContextAllocationStrategy) noexcept override {
    return new Handle<IExecutionContext, Context>(plan);
  }
  int32_t getNbIOTensors() const noexcept override { return plan.names.size(); }
  const char* getIOTensorName(int32_t index) const noexcept override {
    return plan.names[index].c_str();
  }
  TensorIOMode getTensorIOMode(const char* name) const noexcept override {
    return plan.tensors.at(name).is_input ? TensorIOMode::kINPUT : TensorIOMode::kOUTPUT;
  }
  DataType getTensorDataType(const char* name) const noexcept override {
    return DataType(plan.tensors.at(name).type);
  }
  Dims getTensorShape(const char* name) const noexcept override { return plan.get_shape(name, -1); }
  Dims getProfileShape(const char* name, int32_t,
                       OptProfileSelector which) const noexcept override {
    return plan.get_shape(name,
                          which == OptProfileSelector::kMAX ? plan.max_batch : plan.min_batch);
  }

  Plan plan;
};

struct Runtime : UnimplementedVRuntime {
  using UnimplementedVRuntime::deserializeCudaEngine;

  ICudaEngine* deserializeCudaEngine(const void* blob, size_t size) noexcept override {
    std::istringstream text(std::string(static_cast<const char*>(blob), size));
    Plan plan;
    text >> plan.model >> plan.needs_plugin >> plan.min_batch >> plan.max_batch;
    for (std::string name; text >> name; plan.names.push_back(name)) {
      Tensor& tensor = plan.tensors[name];
      text >> tensor.is_input >> tensor.type >> tensor.item_size >> tensor.shape.nbDims;
      for (int axis = 0; axis < tensor.shape.nbDims; ++axis) text >> tensor.shape.d[axis];
    }
    // As if every engine had a RoiAlign layer.
    if (!are_nvidia_plugins_registered) return nullptr;
    if (plan.needs_plugin && !::getPluginRegistry()->getCreator("CpCluster", "1", "")) {
      return nullptr;
    }
    return new Handle<ICudaEngine, Engine>(plan);
  }
};

}  // namespace

extern "C" {

void* createInferRuntime_INTERNAL(void*, int32_t) noexcept { return new Handle<IRuntime, Runtime>; }

int32_t getInferLibVersion() noexcept { return std::atoi(std::getenv("MOCK_TENSORRT_VERSION")); }

IPluginRegistry* getPluginRegistry() noexcept {
  void* lean = dlopen(LEAN_LIBRARY, RTLD_LAZY | RTLD_DEEPBIND);
  return reinterpret_cast<decltype(&getPluginRegistry)>(dlsym(lean, "getPluginRegistry"))();
}

bool initLibNvInferPlugins(void*, const char*) { return are_nvidia_plugins_registered = true; }

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int) {
  *value = attribute == cudaDevAttrComputeCapabilityMajor ? 8 : 7;
  return cudaSuccess;
}
cudaError_t cudaMalloc(void** address, size_t size) {
  *address = std::memset(std::malloc(size), 0xff, size);
  return cudaSuccess;
}
cudaError_t cudaFree(void* address) { return std::free(address), cudaSuccess; }
cudaError_t cudaMemcpy(void* destination, const void* source, size_t size, cudaMemcpyKind) {
  return std::memcpy(destination, source, size), cudaSuccess;
}
cudaError_t cudaMemcpyAsync(void* destination, const void* source, size_t size, cudaMemcpyKind kind,
                            cudaStream_t) {
  return cudaMemcpy(destination, source, size, kind);
}
cudaError_t cudaStreamCreate(cudaStream_t* stream) { return *stream = nullptr, cudaSuccess; }
cudaError_t cudaStreamSynchronize(cudaStream_t) { return cudaSuccess; }
}
