// A node's attributes as TensorRT's plugin fields, which are also how an engine stores them.
#pragma once

#include <NvInferRuntime.h>

#include <vector>

#include "core/attributes.h"

namespace prae::tensorrt {

// Throws std::invalid_argument for a malformed field. Fields with other names are ignored.
Attributes read_fields(const std::vector<AttributeSpec>& specs,
                       const nvinfer1::PluginFieldCollection* fields);

// An engine's buffers were sized for the attributes that it was built with, so even a legal value
// must not differ from them. Throws std::invalid_argument if one does.
void check_checksum(const Attributes& attributes, const nvinfer1::PluginFieldCollection* fields);

// Plugin fields, and the storage for their values.
class Fields {
 public:
  // Names and types only.
  explicit Fields(const std::vector<AttributeSpec>& specs);
  // With values, and a last field for their checksum.
  Fields(const std::vector<AttributeSpec>& specs, const Attributes& attributes);
  Fields(const Fields&) = delete;

  const nvinfer1::PluginFieldCollection* collection() const { return &collection_; }

 private:
  void add(const AttributeSpec& spec, const std::vector<double>& values);

  std::vector<std::vector<float>> floats_;
  std::vector<std::vector<int32_t>> ints_;
  std::vector<nvinfer1::PluginField> fields_;
  nvinfer1::PluginFieldCollection collection_;
};

}  // namespace prae::tensorrt
