#include "cuda/launch.h"
#include "device_buffer.h"

using namespace prae;
using namespace prae::test;

cuda::Tuning tuning_of(const Case& given) {
  cuda::Tuning tuning;
#define PRAE_TUNE(name) tuning.name = given.option(#name, tuning.name)
  PRAE_TUNE(tile_anchors), PRAE_TUNE(select_threads), PRAE_TUNE(cluster_threads);
  PRAE_TUNE(spread_threads), PRAE_TUNE(spread_blocks), PRAE_TUNE(team_lanes);
  PRAE_TUNE(unsorted_candidates), PRAE_TUNE(dependent_launch), PRAE_TUNE(few_candidates);
  return tuning;
}

int main() {
  return serve_nodes([](const auto& node, const Case& given) {
#ifdef PRAE_EMULATED
    shim::seed(unsigned(given.option("seed", 0)));
#endif
    std::vector<DeviceBuffer> inputs, outputs;
    std::vector<Tensor> tensors;
    for (const Input& input : given.inputs) {
      const Layout layout = given.layout_of(input);
      tensors.push_back(
          input.tensor_at(inputs.emplace_back(stored_as(input, layout)).data()).in(layout));
    }
    auto problem = node.bind(tensors);
    std::vector<void*> buffers;
    for (const OutputSpec& output : node.outputs()) {
      buffers.push_back(outputs.emplace_back(bytes_of(output, problem.batch)).data());
    }
    problem.out = bind_outputs(buffers.data(), buffers.size());

    const cuda::Tuning tuning = tuning_of(given);
    const DeviceBuffer workspace(cuda::workspace_bytes(problem, tuning));
    cuda::launch(problem, workspace.data(), nullptr, tuning);
    std::vector<Bytes> results;
    for (const DeviceBuffer& output : outputs) results.push_back(output.download());
    return results;
  });
}
