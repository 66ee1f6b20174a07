// Serves cases to the Python tests over a pipe, so that native code runs under sanitizers, under
// qemu or on a GPU. `harness.py` is the other end.
#pragma once

#include <functional>
#include <iostream>

#include "core/nodes.h"

namespace prae::test {

using Bytes = std::vector<char>;

struct Input {
  DataType type;
  std::vector<i64> dims;
  Bytes bytes;

  Tensor tensor_at(const void* data) const {
    return Tensor::contiguous(data, type, dims.data(), dims.size());
  }
};

// The bytes of a contiguous [B,C,H,W] as `layout` stores them. The padding is NaN.
inline Bytes stored_as(const Input& input, Layout layout) {
  if (layout == Layout::kLinear) return input.bytes;
  const Tensor tensor = input.tensor_at(nullptr);
  const i64 size = input.type == DataType::kFloat16 ? 2 : 4, multiple = i64(layout);
  const i64 channels = tensor.shape[1], cells = tensor.shape[2] * tensor.shape[3];
  const i64 padded = (channels + multiple - 1) / multiple * multiple;
  Bytes bytes(tensor.shape[0] * cells * padded * size, char(0xff));
  for (i64 n = 0; n < i64(input.bytes.size()) / size; ++n) {
    const i64 image = n / cells / channels, channel = n / cells % channels, cell = n % cells;
    memcpy(&bytes[((image * cells + cell) * padded + channel) * size], &input.bytes[n * size],
           size);
  }
  return bytes;
}

struct Case {
  std::string node;
  Attributes attributes;
  Attributes options;  // For the driver itself.
  std::vector<Input> inputs;

  double option(const std::string& name, double otherwise) const {
    return options.count(name) ? options.at(name).at(0) : otherwise;
  }
  Layout layout_of(const Input& input) const {
    return input.dims.size() == 4 ? Layout(int(option("layout", 0))) : Layout::kLinear;
  }
};

// Outputs start as garbage, so that a row left unwritten shows.
constexpr char kGarbage = 0x7b;

inline size_t bytes_of(const OutputSpec& output, i64 batch) {
  size_t bytes = 4 * batch;
  for (const i64 dim : output.dims) bytes *= dim;
  return bytes;
}

template <class T>
T next() {
  T value{};
  std::cin >> value;
  return value;
}

inline Attributes next_attributes() {
  Attributes attributes;
  for (int count = next<int>(); count > 0; --count) {
    std::vector<double>& values = attributes[next<std::string>()];
    values.resize(next<size_t>());
    for (double& value : values) value = std::stod(next<std::string>());
  }
  return attributes;
}

inline Input next_input() {
  Input input{DataType(next<int>()), std::vector<i64>(next<size_t>()), {}};
  for (i64& dim : input.dims) dim = next<i64>();
  input.bytes.resize(next<size_t>());
  std::cin.ignore();
  std::cin.read(input.bytes.data(), input.bytes.size());
  return input;
}

// Answers each case with its outputs, or with the message of a std::invalid_argument.
inline int serve(const std::function<std::vector<Bytes>(const Case&)>& run) {
  std::ios::sync_with_stdio(false);
  for (std::string node; std::cin >> node;) {
    Case given{node, next_attributes(), next_attributes(), {}};
    for (int count = next<int>(); count > 0; --count) given.inputs.push_back(next_input());
    try {
      const std::vector<Bytes> outputs = run(given);
      std::cout << "rows";
      for (const Bytes& output : outputs) std::cout << ' ' << output.size();
      std::cout << '\n';
      for (const Bytes& output : outputs) std::cout.write(output.data(), output.size());
    } catch (const std::invalid_argument& error) {
      std::cout << "refused " << error.what() << '\n';
    }
    std::cout.flush();
  }
  return 0;
}

// Calls `run(node, case)` with the node that each case names.
template <class Run>
int serve_nodes(const Run& run) {
  return serve([&](const Case& given) {
    return given.node == PNms::kName ? run(PNms(given.attributes), given)
                                     : run(CpCluster(given.attributes), given);
  });
}

}  // namespace prae::test
