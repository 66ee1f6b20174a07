// What TensorRT gives to a plugin: dimension expressions and stored fields.
#pragma once

#include <NvInferRuntime.h>

#include <algorithm>
#include <deque>
#include <random>

#include "harness.h"

namespace prae::test {

namespace nv = nvinfer1;

class Dimension final : public nv::IDimensionExpr, private nv::apiv::VDimensionExpr {
 public:
  Dimension(int64_t value, bool constant) : value(value), constant_(constant) { mImpl = this; }

  const int64_t value;

 private:
  bool isConstant() const noexcept override { return constant_; }
  int64_t getConstantValue() const noexcept override { return constant_ ? value : INT64_MIN; }
  bool isSizeTensor() const noexcept override { return false; }

  const bool constant_;
};

class Expressions final : public nv::IExprBuilder, private nv::apiv::VExprBuilder {
 public:
  Expressions() { mImpl = this; }

  // Every dimension is unknown at build time.
  nv::DimsExprs make_dynamic(const nv::Dims& dims) {
    nv::DimsExprs expressions{dims.nbDims, {}};
    for (int n = 0; n < dims.nbDims; ++n)
      expressions.d[n] = &dimensions_.emplace_back(dims.d[n], false);
    return expressions;
  }

  static nv::Dims evaluate(const nv::DimsExprs& expressions) {
    nv::Dims dims{expressions.nbDims, {}};
    for (int n = 0; n < dims.nbDims; ++n)
      dims.d[n] = static_cast<const Dimension*>(expressions.d[n])->value;
    return dims;
  }

 private:
  using Expression = const nv::IDimensionExpr;
  Expression* constant(int64_t value) noexcept override {
    return &dimensions_.emplace_back(value, true);
  }
  Expression* operation(nv::DimensionOperation, Expression&, Expression&) noexcept override {
    std::abort();
  }
  Expression* declareSizeTensor(int32_t, Expression&, Expression&) noexcept override {
    std::abort();
  }

  std::deque<Dimension> dimensions_;
};

// Fields that own their bytes. They are unaligned, as they may in a plan.
class StoredFields {
 public:
  explicit StoredFields(const nv::PluginFieldCollection& source) {
    for (int n = 0; n < source.nbFields; ++n) add(source.fields[n]);
  }

  // As the ONNX parser passes them: those that the creator names, in 32 bits.
  StoredFields(const nv::PluginFieldCollection& names, const Attributes& attributes) {
    for (int n = 0; n < names.nbFields; ++n) {
      const nv::PluginField& field = names.fields[n];
      if (!attributes.count(field.name)) continue;
      const std::vector<double>& values = attributes.at(field.name);
      const auto add_as = [&](auto zero) {
        const std::vector<decltype(zero)> typed(values.begin(), values.end());
        add({field.name, typed.data(), field.type, int32_t(typed.size())});
      };
      field.type == nv::PluginFieldType::kINT32 ? add_as(0) : add_as(0.f);
    }
  }

  void damage(unsigned seed) {
    std::mt19937 random(seed);
    const size_t n = random() % fields_.size();
    nv::PluginField& field = fields_[n];
    switch (random() % 10) {
      case 0:
        field.name = seed % 2 ? "other" : nullptr;
        break;
      case 1:
        field.data = nullptr;
        break;
      case 2:
        field.length = seed % 2 ? field.length - 1 : seed % 4 ? -1 : INT32_MAX;
        break;
      case 3:
        field.type = seed % 2 ? nv::PluginFieldType::kCHAR : nv::PluginFieldType::kUNKNOWN;
        break;
      default:
        flip_bit(seed);
    }
  }

  void flip_bit(unsigned seed) {
    std::mt19937 random(seed);
    Bytes& bytes = bytes_[random() % bytes_.size()];
    bytes[1 + random() % (bytes.size() - 1)] ^= 1 << random() % 8;
  }

  std::string to_string() const {
    std::ostringstream out;
    for (size_t n = 0; n < fields_.size(); ++n) {
      out << ' ' << names_[n] << ' ' << int(fields_[n].type);
      for (const char byte : bytes_[n]) out << ' ' << int(byte);
    }
    return out.str();
  }

  const nv::PluginFieldCollection* get_collection() {
    return &(collection_ = {int32_t(fields_.size()), fields_.data()});
  }

 private:
  void add(const nv::PluginField& field) {
    Bytes& bytes = bytes_.emplace_back(1 + 4 * field.length);
    std::copy_n(static_cast<const char*>(field.data), 4 * field.length, bytes.data() + 1);
    fields_.emplace_back(names_.emplace_back(field.name).c_str(), bytes.data() + 1, field.type,
                         field.length);
  }

  std::deque<std::string> names_;
  std::deque<Bytes> bytes_;
  std::vector<nv::PluginField> fields_;
  nv::PluginFieldCollection collection_;
};

}  // namespace prae::test
