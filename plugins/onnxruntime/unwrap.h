// Converts ONNX Runtime's objects to native types, and exceptions to its statuses.
#pragma once

#include <memory>

#include "core/nodes.h"
#include "onnxruntime/api.h"

namespace prae::ort {

inline void check(const Api& api, Status* status) {
  const std::unique_ptr<Status, void (*)(Status*)> owned(status, api.ReleaseStatus);
  if (status) throw std::runtime_error(api.GetErrorMessage(status));
}

// No exception may cross the C boundary.
template <class Work>
Status* run_with_status(const Api& api, const Work& work) noexcept {
  try {
    work();
    return nullptr;
  } catch (const std::invalid_argument& error) {
    return api.CreateStatus(kInvalidArgument, error.what());
  } catch (const std::exception& error) {
    return api.CreateStatus(kFail, error.what());
  }
}

inline Attributes read_attributes(const Api& api, const KernelInfo* info,
                                  const std::vector<AttributeSpec>& specs) {
  Attributes attributes;
  for (const AttributeSpec& spec : specs) {
    const auto read = [&](auto value, auto get_one, auto get_list, bool is_list) {
      size_t size = 1;
      if (is_list) check(api, get_list(info, spec.name, nullptr, &size));
      std::vector<decltype(value)> values(size);
      Status* status = is_list ? get_list(info, spec.name, values.data(), &size)
                               : get_one(info, spec.name, values.data());
      if (status && spec.optional) return api.ReleaseStatus(status);
      check(api, status);
      attributes[spec.name].assign(values.begin(), values.end());
    };
    if (spec.kind == AttributeKind::kInt || spec.kind == AttributeKind::kInts) {
      read(int64_t{}, api.KernelInfoGetAttribute_int64, api.KernelInfoGetAttributeArray_int64,
           spec.kind == AttributeKind::kInts);
    } else {
      read(float{}, api.KernelInfoGetAttribute_float, api.KernelInfoGetAttributeArray_float,
           spec.kind == AttributeKind::kFloats);
    }
  }
  return attributes;
}

inline void* get_data(const Api& api, Value* value) {
  if (!value) throw_invalid_argument("the node lacks one of its inputs or outputs");
  void* data;
  check(api, api.GetTensorMutableData(value, &data));
  return data;
}

inline Tensor unwrap(const Api& api, Value* value) {
  const void* data = get_data(api, value);
  TypeAndShape* info;
  check(api, api.GetTensorTypeAndShape(value, &info));
  const std::unique_ptr<TypeAndShape, void (*)(TypeAndShape*)> owned(
      info, api.ReleaseTensorTypeAndShapeInfo);
  ElementType element;
  size_t rank;
  check(api, api.GetTensorElementType(info, &element));
  check(api, api.GetDimensionsCount(info, &rank));
  std::vector<int64_t> dims(rank);
  check(api, api.GetDimensions(info, dims.data(), rank));
  const DataType type = element == kFloat     ? DataType::kFloat32
                        : element == kFloat16 ? DataType::kFloat16
                        : element == kInt32   ? DataType::kInt32
                                              : DataType::kOther;
  return Tensor::contiguous(data, type, dims.data(), rank);
}

// The call's problem, with its outputs allocated.
template <class Node>
typename Node::Problem bind(const Api& api, const Node& node, KernelContext* context) {
  size_t count;
  check(api, api.KernelContext_GetInputCount(context, &count));
  std::vector<Tensor> inputs;
  for (size_t n = 0; n < count; ++n) {
    Value* value;
    check(api, api.KernelContext_GetInput(context, n, &value));
    inputs.push_back(unwrap(api, value));
  }
  auto problem = node.bind(inputs);

  std::vector<void*> buffers;
  for (const OutputSpec& output : node.outputs()) {
    std::vector<int64_t> dims{problem.batch};
    dims.insert(dims.end(), output.dims.begin(), output.dims.end());
    Value* value = nullptr;
    check(api,
          api.KernelContext_GetOutput(context, buffers.size(), dims.data(), dims.size(), &value));
    buffers.push_back(get_data(api, value));
  }
  problem.out = bind_outputs(buffers.data(), buffers.size());
  return problem;
}

}  // namespace prae::ort
