// Runs the engine of a fused model. See kUsage.

#include <chrono>
#include <cstdio>
#include <optional>

#include "engine.h"
#include "expectation.h"

namespace prae {
namespace {

using nvinfer1::OptProfileSelector;

constexpr char kUsage[] =
    "usage: run_engine ENGINE INPUT.bin [PLUGIN]\n"
    "         Prints x1 y1 x2 y2 score class for one preprocessed image: the input tensor's "
    "bytes.\n"
    "       run_engine --self-test ENGINE DIRECTORY [PLUGIN]\n"
    "         Runs DIRECTORY's NAME.bin inputs at the smallest and the largest batch, prints the\n"
    "         latency, and fails unless the detections match its expected.txt, if it has one.\n"
    "       run_engine --architecture\n"
    "         Prints the GPU's compute capability, such as 87.";

void print_architecture() {
  int major, minor;
  check_cuda(cudaDeviceGetAttribute(&major, cudaDevAttrComputeCapabilityMajor, 0));
  check_cuda(cudaDeviceGetAttribute(&minor, cudaDevAttrComputeCapabilityMinor, 0));
  std::cout << major << minor << '\n';
}

void print_detections(Engine& engine, const std::vector<char>& input) {
  engine.set_inputs({{engine.get_input_names().at(0), input}}, OptProfileSelector::kMIN);
  engine.run_inference();
  const auto batch = engine.read_detections();
  for (const Detection& detection : batch.at(0)) std::cout << detection << '\n';
}

// The median in milliseconds, of up to 100 runs or 2 seconds.
double measure_latency(Engine& engine) {
  using Clock = std::chrono::steady_clock;
  std::vector<double> durations;
  const auto deadline = Clock::now() + std::chrono::seconds(2);
  do {
    const auto start = Clock::now();
    engine.run_inference();
    durations.push_back(std::chrono::duration<double, std::milli>(Clock::now() - start).count());
  } while (durations.size() < 100 && Clock::now() < deadline);
  std::sort(durations.begin(), durations.end());
  return durations[durations.size() / 2];
}

void check_batch(const std::vector<std::vector<Detection>>& batch, const Expectation& expectation) {
  for (size_t image = 0; image < batch.size(); ++image) {
    const std::vector<std::string> mismatches = expectation.find_mismatches(batch[image]);
    for (const std::string& line : mismatches) std::cerr << line << '\n';
    check_condition(mismatches.empty(),
                    "the detections (x1 y1 x2 y2 score class) differ from the CPU's at index " +
                        std::to_string(image) + " of a batch of " + std::to_string(batch.size()));
  }
}

void run_self_test(Engine& engine, const std::filesystem::path& directory) {
  Inputs inputs;
  for (const std::string& name : engine.get_input_names()) {
    inputs[name] = read_file(directory / (name + ".bin"));
  }
  std::optional<Expectation> expectation;
  if (const auto path = directory / "expected.txt"; exists(path)) expectation.emplace(path);

  size_t previous_size = 0;
  for (const auto selector : {OptProfileSelector::kMIN, OptProfileSelector::kMAX}) {
    engine.set_inputs(inputs, selector);
    engine.run_inference();
    const auto batch = engine.read_detections();
    if (batch.size() == previous_size) break;
    previous_size = batch.size();
    if (expectation) check_batch(batch, *expectation);
    std::printf("Batch of %zu: %.3f ms, without copies.\n", batch.size(), measure_latency(engine));
    // A later run must not depend on what the first left in the workspace.
    if (expectation) check_batch(engine.read_detections(), *expectation);
  }
  if (expectation) {
    std::printf("Passed: compared with %zu detections from the CPU.\n",
                expectation->count_required());
  }
}

void run_command(std::vector<std::string> arguments) {
  check_tensorrt_version();
  if (arguments == std::vector<std::string>{"--architecture"}) return print_architecture();
  const bool is_self_test = !arguments.empty() && arguments[0] == "--self-test";
  arguments.erase(arguments.begin(), arguments.begin() + is_self_test);
  check_condition(arguments.size() == 2 || arguments.size() == 3, kUsage);
  const std::vector<char> input = is_self_test ? std::vector<char>() : read_file(arguments[1]);
  register_nvidia_plugins();
  if (arguments.size() == 3) load_plugin(arguments[2]);
  Engine engine(arguments[0]);
  is_self_test ? run_self_test(engine, arguments[1]) : print_detections(engine, input);
}

}  // namespace
}  // namespace prae

int main(int argc, char** argv) {
  try {
    prae::run_command({argv + 1, argv + argc});
  } catch (const std::exception& error) {
    std::cerr << "error: " << error.what() << '\n';
    return 1;
  }
}
