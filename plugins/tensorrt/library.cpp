// The two functions that `IPluginRegistry::loadLibrary` looks for.
//
// Nothing here calls TensorRT's registry or logger, whose layouts changed in 11, so one build
// serves both.

#include <iterator>

#include "tensorrt/plugin.h"

namespace prae::tensorrt {

extern "C" [[gnu::visibility("default")]] void setLoggerFinder(void*) {}

extern "C" [[gnu::visibility("default")]] nv::IPluginCreatorInterface* const* getCreators(
    int32_t& count) {
  static Creator<CpCluster> cp_cluster;
  static Creator<PNms> p_nms;
  static nv::IPluginCreatorInterface* const creators[] = {&cp_cluster, &p_nms};
  count = std::size(creators);
  return creators;
}

}  // namespace prae::tensorrt
