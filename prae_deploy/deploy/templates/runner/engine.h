// Loads and runs a TensorRT engine, in TensorRT 8.5 to 11. Errors are std::runtime_error.
#pragma once

#include <NvInferRuntime.h>
#include <cuda_runtime_api.h>
#include <dlfcn.h>

#include <cmath>
#include <filesystem>
#include <fstream>
#include <iostream>
#include <map>
#include <memory>
#include <stdexcept>
#include <string>
#include <vector>

namespace prae {

inline void check_condition(bool condition, const std::string& message) {
  if (!condition) throw std::runtime_error(message);
}

inline void check_cuda(cudaError_t status) {
  if (status != cudaSuccess) {
    throw std::runtime_error(std::string("CUDA: ") + cudaGetErrorString(status));
  }
}

inline std::vector<char> read_file(const std::filesystem::path& path) {
  std::ifstream file(path, std::ios::binary);
  check_condition(file && std::filesystem::is_regular_file(path), "cannot read " + path.string());
  std::vector<char> content(std::filesystem::file_size(path));
  check_condition(!!file.read(content.data(), content.size()), "cannot read " + path.string());
  return content;
}

inline nvinfer1::ILogger& get_logger() {
  static struct : nvinfer1::ILogger {
    void log(Severity severity, const char* message) noexcept override {
      if (severity <= Severity::kWARNING) std::cerr << message << '\n';
    }
  } logger;
  return logger;
}

// Calls compiled against another major version's headers would use the wrong virtual functions.
inline void check_tensorrt_version() {
  const int32_t version = getInferLibVersion();
  const int32_t major = version / (version >= 100000 ? 10000 : 1000);  // 100300, but 8502.
  check_condition(major == NV_TENSORRT_MAJOR,
                  "the headers are of TensorRT " + std::to_string(NV_TENSORRT_MAJOR) +
                      ", but the library is of TensorRT " + std::to_string(major));
}

// TensorRT implements some ONNX operators, such as RoiAlign, as plugins that the host must
// register. Without their library, only an engine that uses one fails to load, and TensorRT names
// it.
inline void register_nvidia_plugins() {
  const std::string name = "libnvinfer_plugin.so." + std::to_string(NV_TENSORRT_MAJOR);
  if (void* library = dlopen(name.c_str(), RTLD_LAZY)) {
    using Initializer = bool (*)(void*, const char*);
    const auto initialize = reinterpret_cast<Initializer>(dlsym(library, "initLibNvInferPlugins"));
    check_condition(initialize && initialize(&get_logger(), ""), "cannot initialize " + name);
  }
}

inline void load_plugin(const std::filesystem::path& path) {
#if NV_TENSORRT_MAJOR >= 10
  // dlopen does not search the working directory for a name without a slash.
  const auto resolved = std::filesystem::exists(path) ? std::filesystem::absolute(path) : path;
  check_condition(getPluginRegistry()->loadLibrary(resolved.c_str()),
                  "cannot load the plugin " + path.string());
#else
  throw std::runtime_error("cannot load the plugin " + path.string() + ": it needs TensorRT 10.3");
#endif
}

// In the pixels of the engine's input.
struct Detection {
  float box[4];
  float score;
  int32_t class_index;
  float skew = 0;  // See `compute_skew`.
};

// In pixels. With the upright hull in `box`, it tells an oriented box from its mirror image.
inline float compute_skew(float width, float height, float angle) {
  const float diagonal = std::hypot(width, height) + 1e-6f;
  return (width * width - height * height) / diagonal * std::sin(angle) * std::cos(angle);
}

// `row` is cx, cy, w, h, score, class and the angle.
inline Detection parse_oriented_row(const float* row) {
  const float cos = std::cos(row[6]), sin = std::sin(row[6]);
  const float x = (std::abs(row[2] * cos) + std::abs(row[3] * sin)) / 2;
  const float y = (std::abs(row[2] * sin) + std::abs(row[3] * cos)) / 2;
  return {{row[0] - x, row[1] - y, row[0] + x, row[1] + y},
          row[4],
          int32_t(row[5]),
          compute_skew(row[2], row[3], row[6])};
}

inline std::ostream& operator<<(std::ostream& stream, const Detection& detection) {
  for (const float coordinate : detection.box) stream << coordinate << ' ';
  return stream << detection.score << ' ' << detection.class_index;
}

// The inputs of one image, by tensor name.
using Inputs = std::map<std::string, std::vector<char>>;

class Engine {
 public:
  explicit Engine(const std::filesystem::path& path) {
    const std::vector<char> plan = read_file(path);
    runtime_.reset(nvinfer1::createInferRuntime(get_logger()));
    check_condition(!!runtime_, "cannot create a TensorRT runtime");
    engine_.reset(runtime_->deserializeCudaEngine(plan.data(), plan.size()));
    check_condition(!!engine_, "cannot load the engine " + path.string());
    context_.reset(engine_->createExecutionContext());
    check_condition(!!context_, "cannot create an execution context");
    for (int32_t index = 0; index < engine_->getNbIOTensors(); ++index) {
      const char* name = engine_->getIOTensorName(index);
      const bool is_input = engine_->getTensorIOMode(name) == nvinfer1::TensorIOMode::kINPUT;
      (is_input ? input_names_ : output_names_).push_back(name);
    }
    cudaStream_t stream;
    check_cuda(cudaStreamCreate(&stream));
    stream_.reset(stream);
  }

  const std::vector<std::string>& get_input_names() const { return input_names_; }

  // Allocates the tensors for the profile's smallest or largest batch, and fills every entry of the
  // batch with `inputs`.
  void set_inputs(const Inputs& inputs, nvinfer1::OptProfileSelector batch) {
    for (const std::string& name : input_names_) {
      if (engine_->getTensorShape(name.c_str()).d[0] >= 0) continue;
      const nvinfer1::Dims shape = engine_->getProfileShape(name.c_str(), 0, batch);
      check_condition(context_->setInputShape(name.c_str(), shape), "cannot resize " + name);
    }
    for (const std::string& name : output_names_) allocate_tensor(name);
    for (const std::string& name : input_names_) {
      check_condition(inputs.count(name), "there is no value for the input " + name);
      const std::vector<char>& entry = inputs.at(name);
      const Buffer& buffer = allocate_tensor(name);
      const size_t entry_size = buffer.size / context_->getTensorShape(name.c_str()).d[0];
      check_condition(
          !entry.empty() && entry.size() % entry_size == 0 && buffer.size % entry.size() == 0,
          "the input " + name + " must have " + std::to_string(entry_size) +
              " bytes for each image, not " + std::to_string(entry.size()));
      for (size_t offset = 0; offset < buffer.size; offset += entry.size()) {
        check_cuda(cudaMemcpyAsync(static_cast<char*>(buffer.address.get()) + offset, entry.data(),
                                   entry.size(), cudaMemcpyHostToDevice, stream_.get()));
      }
    }
    check_cuda(cudaStreamSynchronize(stream_.get()));
  }

  // Returns when the GPU has finished.
  void run_inference() {
    check_condition(context_->enqueueV3(stream_.get()), "the engine failed");
    check_cuda(cudaStreamSynchronize(stream_.get()));
  }

  // The detections of the last inference, for each image of the batch.
  std::vector<std::vector<Detection>> read_detections() const {
    return buffers_.count("detections") ? read_packed_output() : read_separate_outputs();
  }

 private:
  struct Buffer {
    std::unique_ptr<void, decltype(&cudaFree)> address{nullptr, cudaFree};
    size_t size = 0;
  };

  const Buffer& allocate_tensor(const std::string& name) {
    using nvinfer1::DataType;
    const DataType type = engine_->getTensorDataType(name.c_str());
    const nvinfer1::Dims shape = context_->getTensorShape(name.c_str());
    Buffer& buffer = buffers_[name] = Buffer();
    buffer.size = type == DataType::kUINT8 ? 1 : type == DataType::kHALF ? 2 : 4;
    for (int axis = 0; axis < shape.nbDims; ++axis) {
      check_condition(shape.d[axis] > 0, "the tensor " + name + " has an unresolved dimension");
      buffer.size *= shape.d[axis];
    }
    void* address;
    check_cuda(cudaMalloc(&address, buffer.size));
    buffer.address.reset(address);
    check_condition(context_->setTensorAddress(name.c_str(), address), "cannot bind " + name);
    return buffer;
  }

  template <class T>
  std::vector<T> download_tensor(const std::string& name) const {
    check_condition(buffers_.count(name), "the engine has no output " + name);
    const Buffer& buffer = buffers_.at(name);
    std::vector<T> values(buffer.size / sizeof(T));
    check_cuda(
        cudaMemcpy(values.data(), buffer.address.get(), buffer.size, cudaMemcpyDeviceToHost));
    return values;
  }

  std::vector<std::vector<Detection>> read_separate_outputs() const {
    const auto counts = download_tensor<int32_t>("num_dets");
    const auto boxes = download_tensor<float>("det_boxes");
    const auto scores = download_tensor<float>("det_scores");
    const auto classes = download_tensor<int32_t>("det_classes");
    const bool is_oriented = buffers_.count("det_oriented_boxes");
    const auto oriented_boxes =
        is_oriented ? download_tensor<float>("det_oriented_boxes") : std::vector<float>();
    const size_t capacity = scores.size() / counts.size();
    std::vector<std::vector<Detection>> batch(counts.size());
    for (size_t image = 0; image < batch.size(); ++image) {
      check_condition(size_t(counts[image]) <= capacity,
                      "num_dets is " + std::to_string(counts[image]) + ", expected 0 to " +
                          std::to_string(capacity));
      for (size_t row = image * capacity; row < image * capacity + counts[image]; ++row) {
        const float* box = &boxes[4 * row];
        batch[image].push_back({{box[0], box[1], box[2], box[3]}, scores[row], classes[row]});
        if (!is_oriented) continue;
        const float* oriented = &oriented_boxes[5 * row];
        batch[image].back().skew = compute_skew(oriented[2], oriented[3], oriented[4]);
      }
    }
    return batch;
  }

  std::vector<std::vector<Detection>> read_packed_output() const {
    const auto values = download_tensor<float>("detections");
    const nvinfer1::Dims shape = context_->getTensorShape("detections");
    std::vector<std::vector<Detection>> batch(shape.d[0]);
    for (size_t index = 0; index < values.size() / shape.d[2]; ++index) {
      const float* row = &values[index * shape.d[2]];
      if (row[4] == 0) continue;  // An unused row.
      batch[index / shape.d[1]].push_back(
          shape.d[2] == 7 ? parse_oriented_row(row)
                          : Detection{{row[0], row[1], row[2], row[3]}, row[4], int32_t(row[5])});
    }
    return batch;
  }

  std::unique_ptr<nvinfer1::IRuntime> runtime_;
  std::unique_ptr<nvinfer1::ICudaEngine> engine_;
  std::unique_ptr<nvinfer1::IExecutionContext> context_;
  std::unique_ptr<CUstream_st, decltype(&cudaStreamDestroy)> stream_{nullptr, cudaStreamDestroy};
  std::vector<std::string> input_names_, output_names_;
  std::map<std::string, Buffer> buffers_;
};

}  // namespace prae
