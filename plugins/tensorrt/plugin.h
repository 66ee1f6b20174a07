// The IPluginV3 binding of a node in `core/nodes.h`. It only checks, unwraps and launches.
#pragma once

#include <NvInferRuntime.h>

#include <cstdio>
#include <exception>
#include <vector>

#include "core/nodes.h"
#include "cuda/launch.h"
#include "tensorrt/fields.h"

namespace prae::tensorrt {

namespace nv = nvinfer1;

// TensorRT's interfaces are noexcept: on an exception, this prints its message and returns
// non-zero. Its logger is not used, since that interface differs between 10 and 11.
template <class Node, class Work>
int32_t run_with_status(Work&& work) noexcept {
  try {
    work();
    return 0;
  } catch (const std::exception& error) {
    std::fprintf(stderr, "%s: %s\n", Node::kName, error.what());
    return 1;
  }
}

inline nv::DataType to_tensorrt(DataType type) {
  return type == DataType::kInt32 ? nv::DataType::kINT32 : nv::DataType::kFLOAT;
}

inline Format get_format(const nv::PluginTensorDesc& tensor) {
  return {tensor.type == nv::DataType::kFLOAT   ? DataType::kFloat32
          : tensor.type == nv::DataType::kHALF  ? DataType::kFloat16
          : tensor.type == nv::DataType::kINT32 ? DataType::kInt32
                                                : DataType::kOther,
          tensor.format == nv::TensorFormat::kLINEAR  ? Layout::kLinear
          : tensor.format == nv::TensorFormat::kHWC   ? Layout::kHwc
          : tensor.format == nv::TensorFormat::kHWC8  ? Layout::kHwc8
          : tensor.format == nv::TensorFormat::kHWC16 ? Layout::kHwc16
                                                      : Layout::kOther};
}

inline Tensor make_tensor(const void* data, const nv::PluginTensorDesc& tensor,
                          const nv::Dims& dims) {
  const auto [type, layout] = get_format(tensor);
  return Tensor::contiguous(data, type, dims.d, dims.nbDims).in(layout);
}

// The name, version and namespace that a plugin and its creator share.
template <class Node, class Interface>
class NamedInterface : public Interface {
 public:
  const char* getPluginName() const noexcept override { return Node::kName; }
  const char* getPluginVersion() const noexcept override { return "1"; }
  const char* getPluginNamespace() const noexcept override { return ""; }
};

// It holds only its attributes, so shapes may change freely and contexts share nothing.
template <class Node>
class Plugin final : public nv::IPluginV3,
                     public NamedInterface<Node, nv::IPluginV3OneCore>,
                     public nv::IPluginV3OneBuildV2,
                     public nv::IPluginV3OneRuntime {
 public:
  static nv::IPluginV3* create(const nv::PluginFieldCollection* fields, bool stored) noexcept {
    Plugin* plugin = nullptr;
    run_with_status<Node>([&] {
      const Attributes attributes = read_fields(Node::attribute_specs(), fields);
      if (stored) check_checksum(attributes, fields);
      plugin = new Plugin(attributes);
    });
    return plugin;
  }

  nv::IPluginV3* clone() noexcept override { return create(fields_.collection(), true); }

  nv::IPluginCapability* getCapabilityInterface(nv::PluginCapabilityType type) noexcept override {
    if (type == nv::PluginCapabilityType::kCORE) return static_cast<nv::IPluginV3OneCore*>(this);
    if (type == nv::PluginCapabilityType::kBUILD) {
      return static_cast<nv::IPluginV3OneBuildV2*>(this);
    }
    return static_cast<nv::IPluginV3OneRuntime*>(this);
  }

  // Building

  int32_t getNbOutputs() const noexcept override { return int32_t(node_.outputs().size()); }

  int32_t getOutputDataTypes(nv::DataType* types, int32_t outputs, const nv::DataType*,
                             int32_t inputs) const noexcept override {
    return run_with_status<Node>([&] {
      check_counts(inputs, outputs);
      for (int n = 0; n < outputs; ++n) types[n] = to_tensorrt(node_.outputs()[n].type);
    });
  }

  int32_t getOutputShapes(const nv::DimsExprs* in, int32_t inputs, const nv::DimsExprs*, int32_t,
                          nv::DimsExprs* out, int32_t outputs,
                          nv::IExprBuilder& builder) noexcept override {
    return run_with_status<Node>([&] {
      check_counts(inputs, outputs);
      if (in[0].nbDims < 1) throw_invalid_argument("the first input has no batch dimension");
      for (int n = 0; n < outputs; ++n) {
        out[n] = {1, {in[0].d[0]}};
        for (const i64 dim : node_.outputs()[n].dims) {
          out[n].d[out[n].nbDims++] = builder.constant(dim);
        }
      }
    });
  }

  bool supportsFormatCombination(int32_t position, const nv::DynamicPluginTensorDesc* tensors,
                                 int32_t inputs, int32_t outputs) noexcept override {
    return inputs == node_.num_inputs() && outputs == getNbOutputs() &&
           accepts_format(node_, position, get_format(tensors[position].desc),
                          get_format(tensors[0].desc));
  }

  int32_t configurePlugin(const nv::DynamicPluginTensorDesc* in, int32_t inputs,
                          const nv::DynamicPluginTensorDesc*, int32_t) noexcept override {
    return run_with_status<Node>([&] { bind_largest_problem(in, inputs); });
  }

  size_t getWorkspaceSize(const nv::DynamicPluginTensorDesc* in, int32_t inputs,
                          const nv::DynamicPluginTensorDesc*, int32_t) const noexcept override {
    size_t bytes = 0;  // On failure `configurePlugin` has already ended the build.
    run_with_status<Node>([&] { bytes = cuda::workspace_bytes(bind_largest_problem(in, inputs)); });
    return bytes;
  }

  // Running

  int32_t onShapeChange(const nv::PluginTensorDesc*, int32_t inputs, const nv::PluginTensorDesc*,
                        int32_t outputs) noexcept override {
    return run_with_status<Node>([&] { check_counts(inputs, outputs); });
  }

  int32_t enqueue(const nv::PluginTensorDesc* in, const nv::PluginTensorDesc*,
                  const void* const* inputs, void* const* outputs, void* workspace,
                  cudaStream_t stream) noexcept override {
    return run_with_status<Node>([&] {
      std::vector<Tensor> tensors;
      for (int n = 0; n < node_.num_inputs(); ++n) {
        tensors.push_back(make_tensor(inputs[n], in[n], in[n].dims));
      }
      typename Node::Problem problem = node_.bind(tensors);
      problem.out = bind_outputs(outputs, node_.outputs().size());
      cuda::launch(problem, workspace, stream);
    });
  }

  nv::IPluginV3* attachToContext(nv::IPluginResourceContext*) noexcept override { return clone(); }

  const nv::PluginFieldCollection* getFieldsToSerialize() noexcept override {
    return fields_.collection();
  }

 private:
  explicit Plugin(const Attributes& attributes)
      : node_(attributes), fields_(Node::attribute_specs(), attributes) {}

  void check_counts(int inputs, int outputs) const {
    if (inputs != node_.num_inputs() || outputs != getNbOutputs()) {
      throw_invalid_argument("expected ", node_.num_inputs(), " inputs and ", getNbOutputs(),
                             " outputs, not ", inputs, " and ", outputs);
    }
  }

  typename Node::Problem bind_largest_problem(const nv::DynamicPluginTensorDesc* in,
                                              int inputs) const {
    std::vector<Tensor> tensors;
    for (int n = 0; n < inputs; ++n) {
      tensors.push_back(make_tensor(nullptr, in[n].desc, in[n].max));
    }
    return node_.bind(tensors);
  }

  const Node node_;
  const Fields fields_;
};

template <class Node>
class Creator final : public NamedInterface<Node, nv::IPluginCreatorV3One> {
 public:
  const nv::PluginFieldCollection* getFieldNames() noexcept override { return names_.collection(); }

  nv::IPluginV3* createPlugin(const char*, const nv::PluginFieldCollection* fields,
                              nv::TensorRTPhase phase) noexcept override {
    return Plugin<Node>::create(fields, phase == nv::TensorRTPhase::kRUNTIME);
  }

 private:
  const Fields names_{Node::attribute_specs()};
};

}  // namespace prae::tensorrt
