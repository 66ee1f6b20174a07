// For hosts that only `dlopen` a plugin: Triton, DeepStream and ONNX Runtime's TensorRT provider.
// On being opened, this library has the host's own TensorRT load the plugin in the same directory.

#include <NvInferRuntime.h>
#include <dlfcn.h>

#include <cstdio>
#include <filesystem>
#include <string>
#include <string_view>

#include "core/nodes.h"

#define PRAE_TEXT(number) #number
#define PRAE_VALUE_AS_TEXT(macro) PRAE_TEXT(macro)

namespace {

// `runtime/backends/tensorrt/provider.py` reads this from the file.
[[gnu::used]] const char kBuiltFor[] = "built for TensorRT " PRAE_VALUE_AS_TEXT(NV_TENSORRT_MAJOR);

// `getCreator` would log an error if it were absent.
bool is_registered(const nvinfer1::IPluginRegistry& registry) {
  int32_t count = 0;
  nvinfer1::IPluginCreatorInterface* const* creators = registry.getAllCreators(&count);
  for (int n = 0; n < count; ++n) {
    if (std::string_view(creators[n]->getInterfaceInfo().kind) != "PLUGIN CREATOR_V3ONE") continue;
    const auto* creator = static_cast<const nvinfer1::IPluginCreatorV3One*>(creators[n]);
    if (std::string_view(creator->getPluginName()) == prae::CpCluster::kName) return true;
  }
  return false;
}

// Another major version's registry has other slots, and calling it would crash the host.
nvinfer1::IPluginRegistry* get_host_registry() {
  for (const std::string name : {"libnvinfer.so.", "libnvinfer_lean.so."}) {
    const std::string file = name + std::to_string(NV_TENSORRT_MAJOR);
    if (void* library = dlopen(file.c_str(), RTLD_LAZY | RTLD_NOLOAD)) {
      return reinterpret_cast<decltype(&getPluginRegistry)>(dlsym(library, "getPluginRegistry"))();
    }
  }
  return nullptr;
}

[[gnu::constructor]] void register_plugin() {
  nvinfer1::IPluginRegistry* registry = get_host_registry();
  if (!registry) {
    std::fprintf(stderr, "prae_deploy: %s, which this host has not loaded\n", kBuiltFor);
    return;
  }
  Dl_info self;
  if (is_registered(*registry) || !dladdr(reinterpret_cast<void*>(register_plugin), &self)) return;
  const auto plugin = std::filesystem::path(self.dli_fname).replace_filename(PRAE_PLUGIN_FILE);
  if (!registry->loadLibrary(plugin.c_str())) {
    std::fprintf(stderr, "prae_deploy: TensorRT cannot load %s\n", plugin.c_str());
  }
}

}  // namespace
