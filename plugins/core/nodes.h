// The two nodes' interface for bindings: it validates attributes, and binds tensors to a problem.
// `prae_deploy/spec/nodes.py` documents their inputs and outputs.
//
// Both have the same members, so a binding is written once as a template. Invalid input throws
// std::invalid_argument; a problem that was returned is safe to run.
#pragma once

#include <vector>

#include "core/attributes.h"
#include "core/problem.h"

namespace prae {

enum class DataType { kFloat32, kFloat16, kInt32, kOther };

// How a runtime may store [B,C,H,W]: as it is, or with the channels last, padded to a multiple.
enum class Layout { kLinear = 0, kHwc = 1, kHwc8 = 8, kHwc16 = 16, kOther = -1 };

struct Format {
  DataType type;
  Layout layout;
};

struct Tensor {
  static constexpr int kMaxRank = 4;

  const void* data = nullptr;  // May be null where only a workspace is being sized.
  DataType type = DataType::kOther;
  int rank = 0;
  i64 shape[kMaxRank] = {}, strides[kMaxRank] = {};  // Strides are in elements.

  template <class Dim>
  static Tensor contiguous(const void* data, DataType type, const Dim* dims, size_t rank) {
    if (rank > kMaxRank)
      throw_invalid_argument("an input has ", rank, " dimensions; the most is ", kMaxRank);
    Tensor tensor{data, type, int(rank)};
    i64 stride = 1;
    for (int axis = tensor.rank - 1; axis >= 0; --axis) {
      tensor.shape[axis] = dims[axis];
      tensor.strides[axis] = stride;
      if (dims[axis] < 0 || __builtin_mul_overflow(stride, dims[axis], &stride)) {
        throw_invalid_argument("an input has the impossible dimension ", dims[axis]);
      }
    }
    return tensor;
  }

  // The same contiguous tensor, stored in `layout`.
  Tensor in(Layout layout) const;
};

// An output's type, and its dimensions after the batch.
struct OutputSpec {
  DataType type;
  std::vector<i64> dims;
};

class CpCluster {
 public:
  using Problem = ClusterProblem;
  static constexpr const char* kName = "CpCluster";
  static const std::vector<AttributeSpec>& attribute_specs();

  explicit CpCluster(const Attributes& attributes);

  int num_inputs() const { return num_head_inputs() + has_thresholds_ + has_class_thresholds_; }
  // These first inputs are all float32 or all float16. The others are float32.
  int num_head_inputs() const { return int(channels_last_.size()); }
  DataType input_type(int /*input*/) const { return DataType::kFloat32; }
  const std::vector<OutputSpec>& outputs() const { return outputs_; }

  // Whether all of the head's tensors are [B,C,H,W], as a convolution writes them.
  bool reads_feature_maps() const;

  // Leaves `out` null: see `bind_outputs`.
  Problem bind(const std::vector<Tensor>& inputs) const;

 private:
  struct Field {
    int tensor, channel;
  };
  struct LevelFields {
    Field boxes, scores, objectness, extras, cells;
  };

  void read_head(const AttributeReader& read);
  void bind_head(const std::vector<Tensor>& inputs, Head& head) const;

  Problem problem_{};
  std::vector<LevelFields> fields_;
  std::vector<int> channels_last_;
  bool has_thresholds_, has_class_thresholds_;
  std::vector<OutputSpec> outputs_;
};

class PNms {
 public:
  using Problem = MergeProblem;
  static constexpr const char* kName = "PNms";
  static const std::vector<AttributeSpec>& attribute_specs();

  explicit PNms(const Attributes& attributes);

  int num_inputs() const { return 4 + has_thresholds_; }
  int num_head_inputs() const { return 0; }
  DataType input_type(int input) const {
    return input == 2 ? DataType::kInt32 : DataType::kFloat32;
  }
  const std::vector<OutputSpec>& outputs() const { return outputs_; }

  bool reads_feature_maps() const { return false; }

  Problem bind(const std::vector<Tensor>& inputs) const;

 private:
  Problem problem_{};
  bool has_thresholds_;
  std::vector<OutputSpec> outputs_;
};

// Whether a node accepts `format` at `position` (inputs, then outputs), given the format of its
// first input.
template <class Node>
bool accepts_format(const Node& node, int position, Format format, Format first) {
  if (position >= node.num_head_inputs()) {
    const int output = position - node.num_inputs();
    const DataType type = output < 0 ? node.input_type(position) : node.outputs().at(output).type;
    return format.type == type && format.layout == Layout::kLinear;
  }
  const bool half = format.type == DataType::kFloat16;
  if (!half && format.type != DataType::kFloat32) return false;
  if (format.type != first.type || format.layout != first.layout) return false;
  const bool padded = format.layout == Layout::kHwc8 || format.layout == Layout::kHwc16;
  return format.layout == Layout::kLinear ||
         (node.reads_feature_maps() && (half ? padded : format.layout == Layout::kHwc));
}

// `buffers` holds one pointer for each of a node's `outputs()`, or for every field of
// `PaddedDetections`.
PaddedDetections bind_outputs(void* const* buffers, size_t count);

}  // namespace prae
