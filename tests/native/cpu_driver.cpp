#include <future>

#include "cpu/run.h"
#include "harness.h"

using namespace prae;
using namespace prae::test;

template <class Node>
std::vector<Bytes> run_once(const Node& node, const Case& given) {
  std::vector<Tensor> tensors;
  for (const Input& input : given.inputs) tensors.push_back(input.tensor_at(input.bytes.data()));
  auto problem = node.bind(tensors);
  std::vector<Bytes> outputs;
  std::vector<void*> buffers;
  for (const OutputSpec& output : node.outputs()) {
    buffers.push_back(outputs.emplace_back(bytes_of(output, problem.batch), kGarbage).data());
  }
  problem.out = bind_outputs(buffers.data(), buffers.size());
  cpu::run(problem, int(given.option("threads", 1)));
  return outputs;
}

int main() {
  return serve_nodes([](const auto& node, const Case& given) {
    std::vector<std::future<std::vector<Bytes>>> others;
    for (int n = 1; n < given.option("callers", 1); ++n) {
      others.push_back(std::async(std::launch::async, [&] { return run_once(node, given); }));
    }
    const std::vector<Bytes> outputs = run_once(node, given);
    for (auto& other : others) {
      if (other.get() != outputs) throw std::logic_error("concurrent calls disagree");
    }
    return outputs;
  });
}
