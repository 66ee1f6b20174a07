// Takes the plugin through the build and run phases, in TensorRT's order, for each case of
// `harness.h`.
//
//   driver PLUGIN [LIBNVINFER]
//
// With the second, the creators come from that TensorRT's registry. As a library, it serves the
// creators that `python_driver.py` gives it.

#include <dlfcn.h>

#include <cstring>
#include <numeric>

#include "device_buffer.h"
#include "host.h"

using namespace prae;
using namespace prae::test;

namespace {

// A Python plugin's destructor releases the object that owns its memory: `~PyIPluginV3Impl`, in
// TensorRT's python/src/infer/pyPlugin.cpp.
struct Destroy {
  void operator()(nv::IPluginV3* plugin) const {
    if (plugin->getAPILanguage() == nv::APILanguage::kPYTHON) return plugin->~IPluginV3();
    delete plugin;
  }
};

using Plugin = std::unique_ptr<nv::IPluginV3, Destroy>;
using Creator = nv::IPluginCreatorV3One;

char* captured_stderr;  // What the plugin has written to `stderr` in this case.
size_t captured_stderr_size;

void expect(bool ok, const char* step) {
  std::fflush(stderr);
  if (!ok)
    throw_invalid_argument(
        step, " failed: ",
        std::string(captured_stderr,
                    std::min(captured_stderr_size, std::strcspn(captured_stderr, "\n"))));
}

template <class Function>
Function* load_symbol(const char* library, const char* name) {
  void* handle = dlopen(library, RTLD_NOW);
  if (!handle) throw std::runtime_error(dlerror());
  return reinterpret_cast<Function*>(dlsym(handle, name));
}

std::map<std::string, Creator*> load_creators(const char* plugin, const char* tensorrt) {
  std::map<std::string, Creator*> creators;
  if (tensorrt) {
    nv::IPluginRegistry* registry =
        load_symbol<nv::IPluginRegistry*()>(tensorrt, "getPluginRegistry")();
    if (!registry->loadLibrary(plugin)) throw std::runtime_error("loadLibrary failed");
    for (const char* name : {CpCluster::kName, PNms::kName}) {
      creators[name] = static_cast<Creator*>(registry->getCreator(name, "1", ""));
    }
  } else {
    int32_t count = 0;
    Creator* const* all = load_symbol<Creator* const*(int32_t&)>(plugin, "getCreators")(count);
    while (count--) creators[all[count]->getPluginName()] = all[count];
  }
  return creators;
}

template <class Capability>
Capability& get_capability(const Plugin& plugin, nv::PluginCapabilityType type) {
  return *static_cast<Capability*>(plugin->getCapabilityInterface(type));
}

nv::IPluginV3OneRuntime& get_runtime(const Plugin& plugin) {
  return get_capability<nv::IPluginV3OneRuntime>(plugin, nv::PluginCapabilityType::kRUNTIME);
}

nv::PluginTensorDesc describe(const Input& input, Layout layout) {
  using Type = nv::DataType;
  using Format = nv::TensorFormat;
  const Type types[] = {Type::kFLOAT, Type::kHALF, Type::kINT32, Type::kINT8};
  nv::Dims dims{int32_t(input.dims.size()), {}};
  std::copy(input.dims.begin(), input.dims.end(), dims.d);
  const std::map<Layout, Format> formats{{Layout::kLinear, Format::kLINEAR},
                                         {Layout::kHwc, Format::kHWC},
                                         {Layout::kHwc8, Format::kHWC8},
                                         {Layout::kHwc16, Format::kHWC16}};
  return {dims, types[int(input.type)], formats.at(layout), 1};
}

// What a plan holds of the layer.
struct Plan {
  std::vector<nv::PluginTensorDesc> tensors;  // The inputs, then the outputs.
  size_t workspace;
  StoredFields fields;
};

Plan build(Creator& creator, const Case& test_case) {
  StoredFields parsed(*creator.getFieldNames(), test_case.attributes);
  Plugin plugin(creator.createPlugin("node", parsed.get_collection(), nv::TensorRTPhase::kBUILD));
  expect(bool(plugin), "createPlugin");
  plugin.reset(plugin->clone());
  auto& core = get_capability<nv::IPluginV3OneCore>(plugin, nv::PluginCapabilityType::kCORE);
  auto& builder = get_capability<nv::IPluginV3OneBuild>(plugin, nv::PluginCapabilityType::kBUILD);
  expect(test_case.node == core.getPluginName(), "getPluginName");

  const int inputs = int(test_case.inputs.size()), outputs = builder.getNbOutputs();
  Expressions expressions;
  std::vector<nv::PluginTensorDesc> tensors;
  std::vector<nv::DataType> in_types, out_types(outputs);
  std::vector<nv::DimsExprs> in_shapes, out_shapes(outputs);
  for (const Input& input : test_case.inputs) {
    in_types.push_back(tensors.emplace_back(describe(input, test_case.layout_of(input))).type);
    in_shapes.push_back(expressions.make_dynamic(tensors.back().dims));
  }
  expect(!builder.getOutputDataTypes(out_types.data(), outputs, in_types.data(), inputs),
         "getOutputDataTypes");
  expect(!builder.getOutputShapes(in_shapes.data(), inputs, nullptr, 0, out_shapes.data(), outputs,
                                  expressions),
         "getOutputShapes");
  for (int n = 0; n < outputs; ++n) {
    tensors.push_back(
        {Expressions::evaluate(out_shapes[n]), out_types[n], nv::TensorFormat::kLINEAR, 1});
  }

  // The profile reaches past the batch that is run.
  std::vector<nv::DynamicPluginTensorDesc> ranges;
  for (const nv::PluginTensorDesc& tensor : tensors) {
    nv::DynamicPluginTensorDesc& range = ranges.emplace_back();
    range = {tensor, tensor.dims, tensor.dims, tensor.dims};
    if (tensor.dims.nbDims >= 3)
      range.desc.dims.d[0] = -1, range.max.d[0] += i64(test_case.option("spare_batch", 0));
  }
  for (int n = 0; n < inputs + outputs; ++n) {
    const auto is_supported = [&] {
      return builder.supportsFormatCombination(n, ranges.data(), inputs, outputs);
    };
    ranges[n].desc.format = nv::TensorFormat::kCHW32;
    expect(!is_supported(), "refusing a vectorised format");
    ranges[n].desc.format = tensors[n].format;
    expect(is_supported(), "supportsFormatCombination");
  }
  expect(!builder.configurePlugin(ranges.data(), inputs, &ranges[inputs], outputs),
         "configurePlugin");
  return {tensors, builder.getWorkspaceSize(ranges.data(), inputs, &ranges[inputs], outputs),
          StoredFields(*get_runtime(plugin).getFieldsToSerialize())};
}

std::vector<Bytes> run(Creator& creator, Plan& plan, const Case& test_case) {
  Plugin plugin(
      creator.createPlugin("node", plan.fields.get_collection(), nv::TensorRTPhase::kRUNTIME));
  expect(bool(plugin), "deserialising");
  plugin.reset(get_runtime(plugin).attachToContext(nullptr));

  const int inputs = int(test_case.inputs.size()), outputs = int(plan.tensors.size()) - inputs;
  std::vector<DeviceBuffer> buffers;
  std::vector<void*> addresses;
  for (const Input& input : test_case.inputs) {
    addresses.push_back(buffers.emplace_back(stored_as(input, test_case.layout_of(input))).data());
  }
  for (int n = inputs; n < inputs + outputs; ++n) {
    const nv::Dims& dims = plan.tensors[n].dims;
    const size_t bytes = std::accumulate(dims.d, dims.d + dims.nbDims, i64(4), std::multiplies());
    addresses.push_back(buffers.emplace_back(bytes).data());
  }
  const DeviceBuffer workspace(plan.workspace);
  const nv::PluginTensorDesc *in = plan.tensors.data(), *out = in + inputs;
  expect(!get_runtime(plugin).setTactic(0), "setTactic");
  expect(!get_runtime(plugin).onShapeChange(in, inputs, out, outputs), "onShapeChange");
  expect(!get_runtime(plugin).enqueue(in, out, addresses.data(), &addresses[inputs],
                                      workspace.data(), nullptr),
         "enqueue");
  std::vector<Bytes> results;
  for (int n = inputs; n < inputs + outputs; ++n) results.push_back(buffers[n].download());
  return results;
}

int serve_with(const std::map<std::string, Creator*>& creators) {
  std::ios::sync_with_stdio(false);  // `cerr`, where the bindings write, keeps the real one.
  stderr = open_memstream(&captured_stderr, &captured_stderr_size);
  return serve([&](const Case& test_case) {
    std::rewind(stderr);
    Creator& creator = *creators.at(test_case.node);
    Plan plan = build(creator, test_case);
    if (test_case.options.count("damage"))
      plan.fields.damage(unsigned(test_case.option("damage", 0)));
    if (test_case.options.count("flip"))
      plan.fields.flip_bit(unsigned(test_case.option("flip", 0)));
    if (test_case.options.count("describe"))
      throw_invalid_argument("workspace ", plan.workspace, plan.fields.to_string());
    return run(creator, plan, test_case);
  });
}

}  // namespace

extern "C" [[gnu::visibility("default")]] int serve_creators(Creator* cp_cluster, Creator* p_nms) {
  return serve_with({{CpCluster::kName, cp_cluster}, {PNms::kName, p_nms}});
}

int main(int argc, char** argv) {
  return serve_with(load_creators(argv[1], argc > 2 ? argv[2] : nullptr));
}
