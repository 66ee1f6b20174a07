#include "core/nodes.h"

#include <algorithm>
#include <climits>
#include <cstdlib>
#include <initializer_list>

#include "core/geometry.h"

namespace prae {
namespace {

constexpr int kMaxChannels = 1 << 20;
constexpr int kMaxHeadInputs = 5 * kMaxLevels;
constexpr i64 kMaxOutputValues = 1 << 28;

std::string format_shape(const Tensor& tensor) {
  std::string text;
  for (int axis = 0; axis < tensor.rank; ++axis) {
    text += (axis ? ", " : "") + std::to_string(tensor.shape[axis]);
  }
  return "[" + text + "]";
}

void check_count(const char* node, const std::vector<Tensor>& inputs, int expected) {
  if (int(inputs.size()) != expected) {
    throw_invalid_argument(node, " expects ", expected, " inputs, not ", inputs.size());
  }
}

int check_batch_size(const Tensor& tensor) {
  if (tensor.shape[0] > kMaxBatch)
    throw_invalid_argument("a batch of ", tensor.shape[0], " is over ", kMaxBatch);
  return int(tensor.shape[0]);
}

template <class T>
const T* get_contiguous_data(const Tensor& tensor, const char* name,
                             std::initializer_list<i64> shape) {
  constexpr bool kIsInteger = std::is_integral_v<T>;
  const DataType type = kIsInteger ? DataType::kInt32 : DataType::kFloat32;
  const Tensor expected = Tensor::contiguous(nullptr, type, shape.begin(), shape.size());
  if (tensor.type != type || tensor.rank != expected.rank ||
      !std::equal(shape.begin(), shape.end(), tensor.shape)) {
    throw_invalid_argument(name, " must be ", kIsInteger ? "int32 " : "float32 ",
                           format_shape(expected), ", not ", format_shape(tensor),
                           tensor.type == type ? "" : " of another type");
  }
  const bool empty = std::count(shape.begin(), shape.end(), 0);
  for (int axis = 0; axis < tensor.rank && !empty; ++axis) {
    if (tensor.shape[axis] > 1 && tensor.strides[axis] != expected.strides[axis]) {
      throw_invalid_argument(name, " must be contiguous");
    }
  }
  return static_cast<const T*>(tensor.data);
}

std::vector<OutputSpec> make_detection_outputs(int rows) {
  return {{DataType::kInt32, {1}},
          {DataType::kFloat32, {rows, 4}},
          {DataType::kFloat32, {rows}},
          {DataType::kInt32, {rows}},
          {DataType::kInt32, {rows}}};
}

void check_oriented_head(const Head& head) {
  if (head.coding != BoxCoding::kCxcywh && head.coding != BoxCoding::kDistribution) {
    throw_invalid_argument("with angle_coding, box_coding must be 1 (CXCYWH) or 4 (DISTRIBUTION), ",
                           "not ", int(head.coding));
  }
  if (head.num_extras != 1 || head.keypoint_size || head.per_class_boxes) {
    throw_invalid_argument("with angle_coding, num_extras must be 1, and keypoint_size and ",
                           "per_class_boxes must be 0");
  }
}

// A head tensor with its grid flattened.
struct Plane {
  i64 rows, columns, channels, anchor_stride, channel_stride;

  Plane(const Tensor& tensor, bool channels_last) {
    const int channel = channels_last ? tensor.rank - 1 : 1;
    const int column = channels_last ? tensor.rank - 2 : tensor.rank - 1;
    channels = tensor.shape[channel], channel_stride = tensor.strides[channel];
    columns = tensor.shape[column], anchor_stride = tensor.strides[column];
    rows = tensor.rank == 4 ? tensor.shape[column - 1] : 1;
    if (rows > kMaxAnchors || columns > kMaxAnchors || rows * columns > kMaxAnchors) {
      throw_invalid_argument("the tensor ", format_shape(tensor), " has over ", kMaxAnchors,
                             " anchors");
    }
    if (columns == 1) anchor_stride = rows > 1 ? tensor.strides[column - 1] : 1;
    if (std::abs(anchor_stride) > INT_MAX || std::abs(channel_stride) > INT_MAX) {
      throw_invalid_argument("the tensor ", format_shape(tensor), " has a stride of over ", INT_MAX,
                             " elements");
    }
    if (rows > 1 && columns > 1 && tensor.strides[column - 1] != columns * anchor_stride) {
      throw_invalid_argument("the rows of the tensor ", format_shape(tensor),
                             " must follow one another in memory");
    }
  }
};

}  // namespace

Tensor Tensor::in(Layout layout) const {
  if (layout == Layout::kLinear) return *this;
  if (rank != 4 || layout == Layout::kOther)
    throw_invalid_argument(format_shape(*this), " cannot have this layout");
  const i64 multiple = i64(layout), padded = (shape[1] + multiple - 1) / multiple * multiple;
  const i64 stored[] = {shape[0], shape[2], shape[3], padded};
  const Tensor last = contiguous(data, type, stored, 4);
  Tensor tensor = *this;
  tensor.strides[0] = last.strides[0], tensor.strides[1] = 1;
  tensor.strides[2] = last.strides[1], tensor.strides[3] = last.strides[2];
  return tensor;
}

bool CpCluster::reads_feature_maps() const {
  return is_grid_coding(problem_.head.coding) &&
         !std::count(channels_last_.begin(), channels_last_.end(), 1);
}

const std::vector<AttributeSpec>& CpCluster::attribute_specs() {
  using Kind = AttributeKind;
  static const std::vector<AttributeSpec> specs = {{"level_fields", Kind::kInts},
                                                   {"level_scales", Kind::kFloats},
                                                   {"channels_last", Kind::kInts},
                                                   {"num_classes", Kind::kInt},
                                                   {"box_coding", Kind::kInt},
                                                   {"logits", Kind::kInt},
                                                   {"bins", Kind::kInt},
                                                   {"cell_offset", Kind::kFloat, true},
                                                   {"per_class_boxes", Kind::kInt},
                                                   {"num_extras", Kind::kInt},
                                                   {"keypoint_size", Kind::kInt},
                                                   {"keypoint_gain", Kind::kFloat},
                                                   {"keypoint_offset", Kind::kFloat},
                                                   {"score_threshold", Kind::kFloat},
                                                   {"candidate_threshold", Kind::kFloat},
                                                   {"iou_threshold", Kind::kFloat},
                                                   {"iou_step", Kind::kFloat},
                                                   {"alphas", Kind::kFloats},
                                                   {"friend_threshold", Kind::kFloat},
                                                   {"max_suppressions", Kind::kInt},
                                                   {"vote_threshold", Kind::kFloat},
                                                   {"multi_label", Kind::kInt},
                                                   {"class_agnostic", Kind::kInt},
                                                   {"max_detections", Kind::kInt},
                                                   {"max_candidates", Kind::kInt},
                                                   {"has_thresholds", Kind::kInt},
                                                   {"has_class_thresholds", Kind::kInt},
                                                   {"describes_clusters", Kind::kInt, true},
                                                   {"raise_scores", Kind::kInt, true},
                                                   {"angle_coding", Kind::kInt, true}};
  return specs;
}

CpCluster::CpCluster(const Attributes& attributes) {
  const AttributeReader read(attributes);
  read_head(read);
  problem_.thresholds = {read.get_fraction("candidate_threshold"),
                         read.get_fraction("score_threshold"), read.get_fraction("iou_threshold")};
  problem_.iou_step = read.get_fraction("iou_step");
  problem_.friend_threshold = read.get_fraction("friend_threshold");
  const std::vector<float> alphas = read.get_list("alphas", 0.f, 1.f, 1, kMaxIterations);
  std::copy(alphas.begin(), alphas.end(), problem_.alphas);
  problem_.iterations = int(alphas.size());
  problem_.max_suppressions = read.get_scalar("max_suppressions", 1, INT_MAX);
  // The lower limit keeps the vote's fixed-point sums from overflowing.
  problem_.vote_threshold = read.get_scalar("vote_threshold", 0.0625f, 1.f);
  problem_.multi_label = read.get_flag("multi_label");
  problem_.class_agnostic = read.get_flag("class_agnostic");
  // Models of format 1 have no such attribute, and raise their scores.
  problem_.raise_scores = !read.has("raise_scores") || read.get_flag("raise_scores");
  problem_.max_detections = read.get_scalar("max_detections", 1, kMaxCandidates);
  problem_.max_candidates = read.get_scalar("max_candidates", 1, kMaxCandidates);
  has_thresholds_ = read.get_flag("has_thresholds");
  has_class_thresholds_ = read.get_flag("has_class_thresholds");

  problem_.describes_clusters =
      read.has("describes_clusters") && read.get_flag("describes_clusters");
  problem_.extras_width = Oriented::kBoxExtras * problem_.head.is_oriented() +
                          problem_.head.num_extras + kSupportValues * problem_.describes_clusters;
  const i64 rows = problem_.max_detections, extras = problem_.extras_width;
  if (rows * extras > kMaxOutputValues) {
    throw_invalid_argument("max_detections × num_extras must not be over ", kMaxOutputValues);
  }
  outputs_ = make_detection_outputs(problem_.max_detections);
  outputs_.push_back({DataType::kInt32, {1}});
  if (extras) outputs_.push_back({DataType::kFloat32, {rows, extras}});
}

void CpCluster::read_head(const AttributeReader& read) {
  Head& head = problem_.head;
  head.num_classes = read.get_scalar("num_classes", 1, kMaxClasses);
  while (1 << head.class_bits < head.num_classes) ++head.class_bits;
  head.coding = BoxCoding(read.get_scalar("box_coding", 0, int(BoxCoding::kCenterNet)));
  head.logits = read.get_flag("logits");
  head.bins = read.get_scalar("bins", 1, 1024);
  head.cell_offset = read.has("cell_offset") ? read.get_fraction("cell_offset") : 0.5f;
  head.per_class_boxes = read.get_flag("per_class_boxes");
  head.num_extras = read.get_scalar("num_extras", 0, kMaxChannels);
  head.keypoint_size = read.get_scalar("keypoint_size", 0, 3);
  head.keypoint_gain = read.get_scalar("keypoint_gain", -1e6f, 1e6f);
  head.keypoint_offset = read.get_scalar("keypoint_offset", -1e6f, 1e6f);
  if (head.keypoint_size == 1) throw_invalid_argument("keypoint_size must be 0, 2 or 3, not 1");
  if (head.per_class_boxes && is_grid_coding(head.coding))
    throw_invalid_argument("per_class_boxes must be decoded");
  if (read.has("angle_coding"))
    head.angle_coding = AngleCoding(read.get_scalar("angle_coding", 0, int(AngleCoding::kSigmoid)));
  if (head.is_oriented()) {
    check_oriented_head(head);
    head.num_extras = 0;
  }

  channels_last_ = read.get_list("channels_last", 0, 1, 1, kMaxHeadInputs);
  const std::vector<float> scales = read.get_list("level_scales", 0.f, 1e6f, 3, 3 * kMaxLevels);
  if (scales.size() % 3)
    throw_invalid_argument("level_scales must have three values for each level");
  head.num_levels = int(scales.size() / 3);
  const size_t count = 8 * head.num_levels;
  const std::vector<int> numbers =
      read.get_list("level_fields", -1, kMaxChannels, count, count / 4 * 5);
  head.has_cells = numbers.size() == count / 4 * 5;
  if (!head.has_cells && numbers.size() != count)
    throw_invalid_argument("level_fields must have 8 or 10 values for each level");
  head.has_objectness = numbers[4] >= 0;

  const int* next = numbers.data();
  const auto field = [&](const char* name, bool required) {
    const Field parsed{next[0], next[1]};
    next += 2;
    if (required &&
        (parsed.tensor < 0 || parsed.tensor >= num_head_inputs() || parsed.channel < 0)) {
      throw_invalid_argument("level_fields puts ", name, " at input ", parsed.tensor, ", channel ",
                             parsed.channel);
    }
    return parsed;
  };
  for (int n = 0; n < head.num_levels; ++n) {
    fields_.push_back({field("boxes", true), field("scores", true),
                       field("objectness", head.has_objectness),
                       field("extras", head.num_extras || head.is_oriented()),
                       head.has_cells ? field("cells", true) : Field{}});
    Level& level = head.levels[n];
    level.stride = scales[3 * n];
    level.anchor_width = scales[3 * n + 1], level.anchor_height = scales[3 * n + 2];
  }
}

ClusterProblem CpCluster::bind(const std::vector<Tensor>& inputs) const {
  check_count(kName, inputs, num_inputs());
  Problem problem = problem_;
  bind_head(inputs, problem.head);
  problem.batch = check_batch_size(inputs[0]);
  if (has_thresholds_) {
    const float* values =
        get_contiguous_data<float>(inputs[num_head_inputs()], "the thresholds", {3});
    problem.runtime_thresholds = reinterpret_cast<const Thresholds*>(values);
  }
  if (has_class_thresholds_) {
    problem.class_thresholds = get_contiguous_data<float>(inputs.back(), "the class thresholds",
                                                          {2, problem.head.num_classes});
  }
  // Buffers are sized by `max_candidates`, so it is clamped to the number of pairs.
  const Head& head = problem.head;
  const i64 pairs = i64(head.num_anchors) * (problem.multi_label ? head.num_classes : 1);
  problem.max_candidates = int(std::clamp<i64>(pairs, 1, problem.max_candidates));
  return problem;
}

void CpCluster::bind_head(const std::vector<Tensor>& inputs, Head& head) const {
  const int rank = is_grid_coding(head.coding) ? 4 : 3;
  head.half = inputs[0].type == DataType::kFloat16;
  for (int n = 0; n < num_head_inputs(); ++n) {
    const Tensor& tensor = inputs[n];
    if (tensor.type != (head.half ? DataType::kFloat16 : DataType::kFloat32)) {
      throw_invalid_argument("the head's tensors must be all float32 or all float16");
    }
    if (tensor.rank != rank)
      throw_invalid_argument("expected ", rank, " dimensions, not ", format_shape(tensor));
    if (tensor.shape[0] != inputs[0].shape[0]) {
      throw_invalid_argument("the batch sizes of ", format_shape(inputs[0]), " and ",
                             format_shape(tensor), " differ");
    }
  }

  const int box_channels = 4 * (head.coding == BoxCoding::kDistribution ? head.bins
                                : head.per_class_boxes                  ? head.num_classes
                                                                        : 1);
  for (int n = 0; n < head.num_levels; ++n) {
    const LevelFields& fields = fields_[n];
    const Tensor& scores = inputs[fields.scores.tensor];
    const Plane grid(scores, channels_last_[fields.scores.tensor]);
    const auto view = [&](const char* name, Field field, int channels) {
      const Tensor& tensor = inputs[field.tensor];
      const Plane plane(tensor, channels_last_[field.tensor]);
      if (plane.rows != grid.rows || plane.columns != grid.columns) {
        throw_invalid_argument(format_shape(tensor), " and ", format_shape(scores),
                               " have different anchors");
      }
      if (field.channel + channels > plane.channels) {
        throw_invalid_argument("the tensor ", format_shape(tensor), " is too small for ", channels,
                               " channels of ", name, " from channel ", field.channel);
      }
      const i64 offset = field.channel * plane.channel_stride * (head.half ? 2 : 4);
      return View{tensor.data ? static_cast<const char*>(tensor.data) + offset : nullptr,
                  tensor.strides[0], int(plane.anchor_stride), int(plane.channel_stride)};
    };
    Level& level = head.levels[n];
    level.boxes = view("boxes", fields.boxes, box_channels);
    level.scores = view("scores", fields.scores, head.num_classes);
    if (head.has_objectness) level.objectness = view("objectness", fields.objectness, 1);
    if (head.num_extras) level.extras = view("extras", fields.extras, head.num_extras);
    if (head.is_oriented()) level.extras = view("angles", fields.extras, 1);
    if (head.has_cells) level.cells = view("cells", fields.cells, 2);
    level.first_anchor = head.num_anchors;
    level.anchors = int(grid.rows * grid.columns);
    level.columns = std::max(1, int(grid.columns));
    head.num_anchors += level.anchors;
  }
  // A key holds anchor and class in 32 bits.
  const i64 max_anchors = std::min<i64>(kMaxAnchors, (i64(1) << 32 >> head.class_bits) - 1);
  if (head.num_anchors > max_anchors) {
    throw_invalid_argument(head.num_anchors, " anchors are too many: with ", head.num_classes,
                           " classes the most is ", max_anchors);
  }
}

const std::vector<AttributeSpec>& PNms::attribute_specs() {
  using Kind = AttributeKind;
  static const std::vector<AttributeSpec> specs = {
      {"weighted", Kind::kInt},          {"iou_threshold", Kind::kFloat},
      {"score_threshold", Kind::kFloat}, {"max_detections", Kind::kInt},
      {"has_thresholds", Kind::kInt},    {"weighs_boxes", Kind::kInt, true}};
  return specs;
}

PNms::PNms(const Attributes& attributes) {
  const AttributeReader read(attributes);
  problem_.weighted = read.get_flag("weighted");
  problem_.weighs_boxes =
      read.has("weighs_boxes") && read.get_flag("weighs_boxes") && problem_.weighted;
  problem_.iou_threshold = read.get_fraction("iou_threshold");
  problem_.score_threshold = read.get_fraction("score_threshold");
  problem_.max_detections = read.get_scalar("max_detections", 1, kMaxCandidates);
  has_thresholds_ = read.get_flag("has_thresholds");
  outputs_ = make_detection_outputs(problem_.max_detections);
}

MergeProblem PNms::bind(const std::vector<Tensor>& inputs) const {
  check_count(kName, inputs, num_inputs());
  const i64 members = inputs[1].shape[1], rows = inputs[1].shape[2], classes = inputs[3].shape[0];
  if (members < 1 || members > kMaxMembers) {
    throw_invalid_argument("P-NMS takes 1 to ", kMaxMembers, " members, not ", members);
  }
  if (rows > kMaxMergedBoxes / members) {
    throw_invalid_argument("P-NMS takes at most ", kMaxMergedBoxes, " boxes, not ", members, " × ",
                           rows);
  }
  if (classes < 1 || classes > kMaxClasses) {
    throw_invalid_argument("the weights must have 1 to ", kMaxClasses, " rows, not ", classes);
  }
  Problem problem = problem_;
  const int batch = problem.batch = check_batch_size(inputs[1]);
  problem.members = int(members), problem.rows_per_member = int(rows);
  problem.weight_rows = int(classes);
  problem.boxes = get_contiguous_data<float>(inputs[0], "the boxes", {batch, members, rows, 4});
  problem.scores = get_contiguous_data<float>(inputs[1], "the scores", {batch, members, rows});
  problem.classes = get_contiguous_data<int>(inputs[2], "the classes", {batch, members, rows});
  problem.weights = get_contiguous_data<float>(inputs[3], "the weights", {classes, members});
  if (has_thresholds_)
    problem.runtime_threshold = get_contiguous_data<float>(inputs[4], "the threshold", {1});
  return problem;
}

PaddedDetections bind_outputs(void* const* buffers, size_t count) {
  const auto ints = [&](size_t n) { return static_cast<int*>(n < count ? buffers[n] : nullptr); };
  const auto floats = [&](size_t n) {
    return static_cast<float*>(n < count ? buffers[n] : nullptr);
  };
  return {ints(0), floats(1), floats(2), ints(3), ints(4), ints(5), floats(6), ints(7)};
}

}  // namespace prae
