#include "tensorrt/fields.h"

#include <algorithm>
#include <cstring>

namespace prae::tensorrt {
namespace {

using nvinfer1::PluginField;
using nvinfer1::PluginFieldType;

constexpr int kMaxLength = 4096;
constexpr AttributeSpec kChecksum{"checksum", AttributeKind::kInt};

template <class T>
std::vector<double> read_values(const PluginField& field) {
  if (field.length < 1 || field.length > kMaxLength || !field.data) {
    throw_invalid_argument("the attribute ", field.name, " must have 1 to ", kMaxLength, " values");
  }
  std::vector<T> values(field.length);
  std::memcpy(values.data(), field.data, values.size() * sizeof(T));  // It may be unaligned.
  return {values.begin(), values.end()};
}

}  // namespace

Attributes read_fields(const std::vector<AttributeSpec>& specs,
                       const nvinfer1::PluginFieldCollection* fields) {
  Attributes attributes;
  for (int n = 0; fields && fields->fields && n < fields->nbFields; ++n) {
    const PluginField& field = fields->fields[n];
    const auto is_named = [&](const AttributeSpec& spec) {
      return !std::strcmp(spec.name, field.name);
    };
    if (!field.name || std::none_of(specs.begin(), specs.end(), is_named)) continue;
    if (field.type == PluginFieldType::kFLOAT32) {
      attributes[field.name] = read_values<float>(field);
    } else if (field.type == PluginFieldType::kINT32) {
      attributes[field.name] = read_values<int32_t>(field);
    } else if (field.type == PluginFieldType::kINT64) {
      attributes[field.name] = read_values<int64_t>(field);
    } else {
      throw_invalid_argument("the attribute ", field.name, " must hold float32, int32 or int64");
    }
  }
  return attributes;
}

void check_checksum(const Attributes& attributes, const nvinfer1::PluginFieldCollection* fields) {
  if (read_fields({kChecksum}, fields)[kChecksum.name] !=
      std::vector<double>(1, compute_checksum(attributes))) {
    throw_invalid_argument("the attributes stored in the engine are damaged");
  }
}

Fields::Fields(const std::vector<AttributeSpec>& specs) {
  for (const AttributeSpec& spec : specs) add(spec, {});
}

Fields::Fields(const std::vector<AttributeSpec>& specs, const Attributes& attributes) {
  for (const AttributeSpec& spec : specs) {
    if (attributes.count(spec.name)) add(spec, attributes.at(spec.name));
  }
  add(kChecksum, {double(compute_checksum(read_fields(specs, &collection_)))});
}

void Fields::add(const AttributeSpec& spec, const std::vector<double>& values) {
  const int32_t length = int32_t(values.size());
  if (spec.kind == AttributeKind::kFloat || spec.kind == AttributeKind::kFloats) {
    const float* data = floats_.emplace_back(values.begin(), values.end()).data();
    fields_.emplace_back(spec.name, data, PluginFieldType::kFLOAT32, length);
  } else {
    const int32_t* data = ints_.emplace_back(values.begin(), values.end()).data();
    fields_.emplace_back(spec.name, data, PluginFieldType::kINT32, length);
  }
  collection_ = {int32_t(fields_.size()), fields_.data()};
}

}  // namespace prae::tensorrt
