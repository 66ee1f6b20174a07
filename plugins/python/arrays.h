// Conversions between Python objects and native types.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/vector.h>

#include <algorithm>

#include "core/nodes.h"

namespace prae::python {

namespace nb = nanobind;

using HostArray = nb::ndarray<nb::ro, nb::device::cpu>;

inline Attributes to_attributes(const nb::dict& values) {
  Attributes attributes;
  for (const auto [name, value] : values) {
    const bool is_list = nb::isinstance<nb::list>(value) || nb::isinstance<nb::tuple>(value);
    attributes[nb::str(name).c_str()] =
        is_list ? nb::cast<std::vector<double>>(value) : std::vector{nb::cast<double>(value)};
  }
  return attributes;
}

inline std::vector<Tensor> to_tensors(const std::vector<HostArray>& arrays) {
  constexpr nb::dlpack::dtype kHalf{uint8_t(nb::dlpack::dtype_code::Float), 16, 1};
  std::vector<Tensor> tensors;
  for (const HostArray& array : arrays) {
    const DataType type = array.dtype() == nb::dtype<float>() ? DataType::kFloat32
                          : array.dtype() == kHalf            ? DataType::kFloat16
                          : array.dtype() == nb::dtype<int>() ? DataType::kInt32
                                                              : DataType::kOther;
    if (reinterpret_cast<u64>(array.data()) % std::max<size_t>(array.itemsize(), 1)) {
      throw_invalid_argument("an array is not aligned in memory; pass a copy of it");
    }
    tensors.push_back(Tensor::contiguous(array.data(), type, array.shape_ptr(), array.ndim()));
    std::copy_n(array.stride_ptr(), array.ndim(), tensors.back().strides);
  }
  return tensors;
}

// Arrays are trimmed to their count, so rows that cannot be filled need no memory.
inline void trim_max_detections(ClusterProblem& problem) {
  problem.max_detections = minimum(problem.max_detections, problem.max_candidates);
}
inline void trim_max_detections(MergeProblem& problem) {
  problem.max_detections =
      minimum(problem.max_detections, problem.members * problem.rows_per_member);
}

// One allocation that any number of NumPy arrays are views of.
class Block {
 public:
  explicit Block(u64 bytes) : memory_(new char[bytes]) {
    owner_ =
        nb::capsule(memory_, [](void* memory) noexcept { delete[] static_cast<char*>(memory); });
  }

  void* data() const { return memory_; }

  template <class T>
  nb::object view(T* data, std::initializer_list<size_t> shape) const {
    return nb::ndarray<nb::numpy, T>(data, shape, owner_).cast();
  }

 private:
  char* memory_;
  nb::object owner_;
};

}  // namespace prae::python
