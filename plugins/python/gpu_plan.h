// A node's launches on tensors of fixed shapes, for CuPy. Only the addresses change between calls.
#pragma once

#include <nanobind/stl/optional.h>
#include <nanobind/stl/tuple.h>

#include <atomic>

#include "cuda/plan.h"
#include "python/arrays.h"
#include "python/cuda_driver.h"

namespace prae::python {

// Strides are in elements. Without them, the tensor is contiguous in its layout.
using TensorSpec = std::tuple<DataType, std::vector<i64>, std::optional<std::vector<i64>>, Layout>;

using Addresses = std::vector<u64>;

template <class Node>
class GpuPlan {
 public:
  // If `has_labels`, the last address is that of each anchor's class. `trimmed` is
  // `trim_max_detections`.
  GpuPlan(const Node& node, const std::vector<TensorSpec>& specs, bool has_labels, bool trimmed,
          const cuda::Tuning& tuning)
      : node_(node), has_labels_(has_labels), trimmed_(trimmed), tuning_(tuning) {
    for (const auto& [type, shape, strides, layout] : specs) {
      tensors_.push_back(Tensor::contiguous(nullptr, type, shape.data(), shape.size()).in(layout));
      for (size_t n = 0; strides && n < shape.size(); ++n)
        tensors_.back().strides[n] = strides->at(n);
    }
    const auto problem = bind(tensors_);
    const auto plan = cuda::plan(problem, nullptr, tuning);
    rows = problem.max_detections, workspace_bytes = plan.workspace_bytes;
    for (const cuda::Launch& launch : plan.launches) {
      launches.emplace_back(cuda::kKernelNames[int(launch.kernel)], launch.blocks, launch.threads,
                            launch.iteration);
    }
  }

  // Enqueues the kernels. `outputs` has an address for each field of `PaddedDetections`, or the
  // first few.
  void launch(const KernelLauncher& launcher, const Addresses& inputs, const Addresses& outputs,
              u64 workspace, u64 stream) const {
    auto plan = create_plan(inputs, outputs, workspace);
    launcher.launch(plan, 0, plan.launches.size(), stream);
  }

  // Also waits for the stream. The host must be able to read the `candidates` output, which shows
  // whether the multi-block kernels are needed. They are enqueued up front only if the previous
  // call needed them.
  void run(const KernelLauncher& launcher, const Addresses& inputs, const Addresses& outputs,
           u64 workspace, u64 stream) {
    auto plan = create_plan(inputs, outputs, workspace);
    const size_t launch_count = plan.launches.size();
    size_t end = launch_count;
    while (!expects_dense_image_ && end > 0 && is_multi_block(plan.launches[end - 1].kernel)) --end;
    launcher.launch(plan, 0, end, stream);
    launcher.synchronize(stream);
    if constexpr (std::is_same_v<Node, CpCluster>) {
      const int* const counts = plan.arguments.problem.out.candidates;
      const bool has_dense_image =
          std::any_of(counts, counts + plan.arguments.problem.batch,
                      [&](int count) { return count > plan.arguments.single_block_limit; });
      expects_dense_image_ = has_dense_image;
      if (!has_dense_image || end == launch_count) return;
      launcher.launch(plan, end, launch_count, stream);
      launcher.synchronize(stream);
    }
  }

  int rows;
  u64 workspace_bytes;
  std::vector<std::tuple<std::string, int, int, int>> launches;

 private:
  auto create_plan(const Addresses& inputs, const Addresses& outputs, u64 workspace) const {
    std::vector<Tensor> tensors = tensors_;
    for (size_t n = 0; n < tensors.size(); ++n)
      tensors[n].data = reinterpret_cast<void*>(inputs.at(n));
    auto problem = bind(tensors);
    if constexpr (std::is_same_v<Node, CpCluster>) {
      if (has_labels_)
        problem.head.labels = reinterpret_cast<const i64*>(inputs.at(tensors.size()));
    }
    std::vector<void*> buffers(outputs.size());
    for (size_t n = 0; n < outputs.size(); ++n) buffers[n] = reinterpret_cast<void*>(outputs[n]);
    problem.out = bind_outputs(buffers.data(), buffers.size());
    return cuda::plan(problem, reinterpret_cast<void*>(workspace), tuning_);
  }

  typename Node::Problem bind(const std::vector<Tensor>& tensors) const {
    auto problem = node_.bind(tensors);
    if (trimmed_) trim_max_detections(problem);
    return problem;
  }

  Node node_;
  std::vector<Tensor> tensors_;
  bool has_labels_, trimmed_;
  cuda::Tuning tuning_;
  std::atomic<bool> expects_dense_image_ = false;
};

}  // namespace prae::python
