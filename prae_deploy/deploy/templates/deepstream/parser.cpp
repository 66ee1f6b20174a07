// DeepStream's box parser for a fused model. The detections are final, so it only copies them.

#include <nvdsinfer_custom_impl.h>

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstdio>
#include <cstring>
#include <utility>
#include <vector>

namespace {

template <typename T>
const T* find_output(const std::vector<NvDsInferLayerInfo>& layers, const char* name,
                     NvDsInferDataType type, bool is_required = true) {
  for (const NvDsInferLayerInfo& layer : layers) {
    if (std::strcmp(layer.layerName, name) == 0 && layer.dataType == type) {
      return static_cast<const T*>(layer.buffer);
    }
  }
  if (is_required) {
    std::fprintf(stderr, "prae_deploy: the engine has no output %s of the expected type\n", name);
  }
  return nullptr;
}

// From DeepStream 9 on, an object is a rectangle that is rotated about its center, by radians from
// the x axis to the y axis. nvinfer clips the rectangle before that rotation, so the angle is
// reduced to within 45 degrees. `box` is cx, cy, w, h and the angle.
template <typename Object>
auto set_oriented_box(Object* object, const float* box) -> decltype(void(object->rotation_angle)) {
  int quarter_turns;
  object->rotation_angle = std::remquo(box[4], float(M_PI_2), &quarter_turns);
  object->width = box[2];
  object->height = box[3];
  if (quarter_turns % 2) std::swap(object->width, object->height);
  object->left = box[0] - object->width / 2;
  object->top = box[1] - object->height / 2;
}

// Earlier versions have no angle, and keep the hull.
[[maybe_unused]] void set_oriented_box(...) {}

}  // namespace

// Called once for each frame, with that frame's part of every output.
extern "C" bool NvDsInferParsePraeDeploy(const std::vector<NvDsInferLayerInfo>& layers,
                                         const NvDsInferNetworkInfo& network,
                                         const NvDsInferParseDetectionParams&,
                                         std::vector<NvDsInferObjectDetectionInfo>& objects) {
  const auto* count = find_output<int32_t>(layers, "num_dets", INT32);
  const auto* boxes = find_output<float>(layers, "det_boxes", FLOAT);
  const auto* scores = find_output<float>(layers, "det_scores", FLOAT);
  const auto* classes = find_output<int32_t>(layers, "det_classes", INT32);
  if (!count || !boxes || !scores || !classes) return false;
  const auto* oriented_boxes = find_output<float>(layers, "det_oriented_boxes", FLOAT, false);

  const auto clip = [](float value, float limit) { return std::clamp(value, 0.0f, limit); };
  for (int32_t row = 0; row < *count; ++row) {
    const float* box = boxes + 4 * row;
    NvDsInferObjectDetectionInfo object{};
    object.classId = classes[row];
    object.detectionConfidence = scores[row];
    object.left = clip(box[0], network.width);
    object.top = clip(box[1], network.height);
    object.width = clip(box[2], network.width) - object.left;
    object.height = clip(box[3], network.height) - object.top;
    if (!(object.width > 0 && object.height > 0)) continue;
    if (oriented_boxes) set_oriented_box(&object, oriented_boxes + 5 * row);
    objects.push_back(object);
  }
  return true;
}

CHECK_CUSTOM_PARSE_FUNC_PROTOTYPE(NvDsInferParsePraeDeploy);
