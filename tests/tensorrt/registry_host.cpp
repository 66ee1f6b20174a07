// A host that only opens a library, as Triton and DeepStream do. It prints the registered plugins.
//
//   registry_host LIBNVINFER LIBRARY

#include <NvInferRuntime.h>
#include <dlfcn.h>

#include <cstdio>
#include <initializer_list>

int main(int, char** argv) {
  void* tensorrt = dlopen(argv[1], RTLD_NOW | RTLD_GLOBAL);
  for (int n = 0; n < 2; ++n) {
    void* library = dlopen(argv[2], RTLD_NOW);
    if (!library) return std::fprintf(stderr, "%s\n", dlerror()), 1;
    dlclose(library);
  }
  auto* registry =
      reinterpret_cast<nvinfer1::IPluginRegistry* (*)()>(dlsym(tensorrt, "getPluginRegistry"))();
  for (const char* name : {"CpCluster", "PNms"}) {
    if (registry->getCreator(name, "1", "")) std::puts(name);
  }
}
