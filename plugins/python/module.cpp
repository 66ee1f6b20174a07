// prae_deploy._native: the CPU back end on NumPy arrays, and the launch plan for CuPy.

#include <nanobind/stl/function.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>

#include "core/arena.h"
#include "core/decode.h"
#include "cpu/run.h"
#include "python/gpu_plan.h"

namespace prae::python {
namespace {

using namespace nb::literals;
using Labels = nb::ndarray<const int64_t, nb::ndim<1>, nb::c_contig, nb::device::cpu>;

int get_extras_width(const ClusterProblem& problem) { return problem.extras_width; }
int get_extras_width(const MergeProblem&) { return 0; }

// Returns the bytes needed.
template <class Problem>
u64 allocate_outputs(Problem& problem, void* block) {
  Arena arena(block);
  const i64 batch = problem.batch, rows = batch * problem.max_detections;
  PaddedDetections& out = problem.out;
  out.count = arena.allocate<int>(batch);
  out.candidates = arena.allocate<int>(batch);
  out.faults = arena.allocate<int>(batch);
  out.boxes = arena.allocate<float>(4 * rows);
  out.scores = arena.allocate<float>(rows);
  out.classes = arena.allocate<int>(rows);
  out.indices = arena.allocate<int>(rows);
  out.extras = arena.allocate<float>(rows * get_extras_width(problem));
  return arena.get_required_bytes();
}

void check_faults(int faults) {
  if (faults & kFaultNotProbabilities) {
    throw_invalid_argument(
        "the scores are not all from 0 to 1: give activation=\"sigmoid\" for logits, or "
        "check the head's name, which ends in -seg or -pose if other channels follow them");
  }
  if (faults & kFaultLabelTooWide) throw_invalid_argument("a class does not fit in 32 bits");
}

void set_labels(ClusterProblem& problem, const i64* labels, i64 count) {
  if (problem.head.num_classes != 1 || problem.class_thresholds || problem.batch != 1 ||
      count != problem.head.num_anchors) {
    throw_invalid_argument("labels need one image, one score channel and a label for each anchor");
  }
  problem.head.labels = labels;
}

template <class Problem>
Block run_on_cpu(Problem& problem, int threads) {
  trim_max_detections(problem);
  Block block(allocate_outputs(problem, nullptr));
  allocate_outputs(problem, block.data());
  const nb::gil_scoped_release unlocked;
  cpu::run(problem, threads);
  return block;
}

// The first fields of `Detections`.
template <class Problem>
nb::tuple make_detections(const Problem& problem, const Block& block, int image) {
  const PaddedDetections& out = problem.out;
  const size_t count = out.count[image], extras = get_extras_width(problem);
  const i64 first = i64(image) * problem.max_detections;
  constexpr bool kSelects = std::is_same_v<Problem, ClusterProblem>;
  return nb::make_tuple(
      block.view(out.boxes + 4 * first, {count, 4}), block.view(out.scores + first, {count}),
      block.view(out.classes + first, {count}), block.view(out.indices + first, {count}),
      kSelects ? nb::cast(out.candidates[image]) : nb::none(),
      extras ? block.view(out.extras + first * extras, {count, extras}) : nb::none());
}

nb::list cluster(const CpCluster& node, const std::vector<HostArray>& inputs,
                 const std::optional<Labels>& labels, int threads) {
  ClusterProblem problem = node.bind(to_tensors(inputs));
  if (labels) set_labels(problem, reinterpret_cast<const i64*>(labels->data()), labels->size());
  const Block block = run_on_cpu(problem, threads);
  nb::list detections;
  for (int image = 0; image < problem.batch; ++image) {
    check_faults(problem.out.faults[image]);
    detections.append(make_detections(problem, block, image));
  }
  return detections;
}

nb::list merge(const PNms& node, const std::vector<HostArray>& inputs,
               const std::optional<nb::ndarray<int, nb::c_contig, nb::device::cpu>>& leaders) {
  MergeProblem problem = node.bind(to_tensors(inputs));
  if (leaders && leaders->size() != inputs[1].size())
    throw_invalid_argument("leaders must be shaped as the scores");
  if (leaders) problem.leaders = leaders->data();
  const Block block = run_on_cpu(problem, 1);
  nb::list detections;
  for (int image = 0; image < problem.batch; ++image) {
    detections.append(make_detections(problem, block, image));
  }
  return detections;
}

template <class T>
nb::tuple decode_all(const ClusterProblem& problem) {
  const Head& head = problem.head;
  const size_t batch = problem.batch, anchors = head.num_anchors, classes = head.num_classes;
  const size_t boxes_per_anchor = head.per_class_boxes ? classes : 1,
               extras_per_anchor = problem.extras_width;
  const size_t total = batch * anchors;
  const Block block(total * (4 * boxes_per_anchor + classes + extras_per_anchor) * sizeof(float));
  float* const boxes = static_cast<float*>(block.data());
  float* const scores = boxes + total * 4 * boxes_per_anchor;
  float* const extras = scores + total * classes;
  for (size_t n = 0; n < total; ++n) {
    const Anchor<T> anchor = find_anchor<T>(head, int(n / anchors), int(n % anchors));
    const float objectness = anchor.objectness();
    if (head.is_oriented()) {
      const OrientedBox box = anchor.oriented_box();
      const Box hull = get_hull(box);
      memcpy(boxes + 4 * n, &hull, sizeof hull);
      write_box_extras(extras + n * extras_per_anchor, box);
    }
    for (size_t c = 0; c < boxes_per_anchor && !head.is_oriented(); ++c) {
      const Box box = head.per_class_boxes ? anchor.box_of_class(int(c)) : anchor.box();
      memcpy(boxes + 4 * (n * boxes_per_anchor + c), &box, sizeof box);
    }
    for (size_t c = 0; c < classes; ++c) {
      scores[n * classes + c] =
          activate(head, anchor.read(anchor.level.scores, int(c))) * objectness;
    }
    for (int c = 0; c < head.num_extras; ++c) extras[n * extras_per_anchor + c] = anchor.extra(c);
  }
  return nb::make_tuple(head.per_class_boxes ? block.view(boxes, {batch, anchors, classes, 4})
                                             : block.view(boxes, {batch, anchors, 4}),
                        block.view(scores, {batch, anchors, classes}),
                        block.view(extras, {batch, anchors, extras_per_anchor}));
}

nb::tuple decode(const nb::dict& head, const std::vector<HostArray>& tensors) {
  Attributes attributes = to_attributes(head);
  attributes.insert({"angle_coding", {0}});
  // Decoding reads none of the settings. These three add inputs or extras; 1 suits the others.
  attributes["has_thresholds"] = attributes["has_class_thresholds"] = {0};
  attributes["describes_clusters"] = {0};
  for (const AttributeSpec& spec : CpCluster::attribute_specs())
    attributes.insert({spec.name, {1}});
  const ClusterProblem problem = CpCluster(attributes).bind(to_tensors(tensors));
  return problem.head.half ? decode_all<Half>(problem) : decode_all<float>(problem);
}

template <class Node>
nb::class_<Node> bind_node(nb::module_& module) {
  using Plan = GpuPlan<Node>;
  nb::class_<Node> node(module, Node::kName);
  nb::class_<Plan>(node, "Plan")
      .def(nb::init<const Node&, const std::vector<TensorSpec>&, bool, bool, const cuda::Tuning&>())
      .def("launch", &Plan::launch, nb::call_guard<nb::gil_scoped_release>())
      .def("run", &Plan::run, nb::call_guard<nb::gil_scoped_release>())
      .def_ro("rows", &Plan::rows)
      .def_ro("workspace_bytes", &Plan::workspace_bytes)
      .def_ro("launches", &Plan::launches);
  const auto attributes = [] {
    nb::dict is_float;
    for (const AttributeSpec& spec : Node::attribute_specs()) {
      is_float[spec.name] =
          spec.kind == AttributeKind::kFloat || spec.kind == AttributeKind::kFloats;
    }
    return is_float;
  };
  const auto outputs = [](const Node& self) {
    nb::list specs;
    for (const OutputSpec& spec : self.outputs())
      specs.append(nb::make_tuple(spec.type, spec.dims));
    return specs;
  };
  const auto accepts_formats = [](const Node& self, int position, DataType type, Layout layout,
                                  DataType first_type, Layout first_layout) {
    return accepts_format(self, position, {type, layout}, {first_type, first_layout});
  };
  return node
      .def("__init__",
           [](Node* self, const nb::dict& values) { new (self) Node(to_attributes(values)); })
      .def_static("attributes", attributes)
      .def("outputs", outputs)
      .def("accepts", accepts_formats);
}

void raise_as_prae_error(const std::exception_ptr& thrown, void*) {
  try {
    std::rethrow_exception(thrown);
  } catch (const std::invalid_argument& error) {
    PyErr_SetString(nb::module_::import_("prae_deploy.errors").attr("PraeError").ptr(),
                    error.what());
  }
}

}  // namespace

NB_MODULE(_native, module) {
  nb::register_exception_translator(raise_as_prae_error);
  using cuda::Tuning;
  nb::class_<Tuning>(module, "Tuning")
      .def(nb::init<>())
      .def_rw("tile_anchors", &Tuning::tile_anchors)
      .def_rw("select_threads", &Tuning::select_threads)
      .def_rw("cluster_threads", &Tuning::cluster_threads)
      .def_rw("spread_threads", &Tuning::spread_threads)
      .def_rw("spread_blocks", &Tuning::spread_blocks)
      .def_rw("few_candidates", &Tuning::few_candidates)
      .def_rw("team_lanes", &Tuning::team_lanes)
      .def_rw("unsorted_candidates", &Tuning::unsorted_candidates)
      .def_rw("dependent_launch", &Tuning::dependent_launch);
  nb::class_<KernelLauncher>(module, "KernelLauncher")
      .def(nb::init<const std::function<u64(const char*)>&, std::vector<u64>, int, bool>());
  module.attr("KERNEL_NAMES") =
      std::vector<std::string>(std::begin(cuda::kKernelNames), std::end(cuda::kKernelNames));
  // Named as TensorRT names them.
  nb::enum_<DataType>(module, "DataType")
      .value("FLOAT", DataType::kFloat32)
      .value("HALF", DataType::kFloat16)
      .value("INT32", DataType::kInt32)
      .value("OTHER", DataType::kOther);
  nb::enum_<Layout>(module, "Layout")
      .value("LINEAR", Layout::kLinear)
      .value("HWC", Layout::kHwc)
      .value("HWC8", Layout::kHwc8)
      .value("HWC16", Layout::kHwc16)
      .value("OTHER", Layout::kOther);
  bind_node<CpCluster>(module).def("run", cluster, "inputs"_a, "labels"_a.none(), "threads"_a);
  bind_node<PNms>(module).def("run", merge, "inputs"_a, "leaders"_a.none());
  module.def("checksum",
             [](const nb::dict& values) { return compute_checksum(to_attributes(values)); });
  module.def("decode", decode);
  module.def("check_faults", check_faults);
  module.def("instruction_set", cpu::instruction_set);
}

}  // namespace prae::python
