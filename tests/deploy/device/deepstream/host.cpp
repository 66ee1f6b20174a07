// Opens the box parser as nvinfer does, and prints its objects for one frame.
// With a third argument, the frame also has oriented boxes.

#include <dlfcn.h>
#include <nvdsinfer_custom_impl.h>

#include <cstdio>
#include <vector>

using Layers = std::vector<NvDsInferLayerInfo>;
using Objects = std::vector<NvDsInferObjectDetectionInfo>;
using Parse = bool(const Layers&, const NvDsInferNetworkInfo&, const NvDsInferParseDetectionParams&,
                   Objects&);

int main(int argc, char** argv) {
  auto* parse = reinterpret_cast<Parse*>(dlsym(dlopen(argv[1], RTLD_LAZY), argv[2]));
  // Inside, across the edges, outside, and an unused row.
  int count = 3, classes[] = {4, 1, 2, 3};
  float boxes[] = {10, 20, 40, 80, -5, 190, 400, 210, 330, 0, 340, 9, 1, 1, 2, 2};
  float scores[] = {0.75, 0.5, 0.25, 0.125};
  Layers layers = {{FLOAT, "det_scores", scores},
                   {INT32, "det_classes", classes},
                   {INT32, "num_dets", &count},
                   {FLOAT, "det_boxes", boxes}};
  float oriented_boxes[] = {25, 50, 60, 10, 1.25, 100, 200, 40, 8, -0.5, 0, 0, 0, 0, 0};
  if (argc > 3) layers.insert(layers.begin(), {FLOAT, "det_oriented_boxes", oriented_boxes});
  Objects objects;
  if (!parse(layers, {320, 200}, {}, objects)) return 1;
  for (const auto& o : objects) {
    std::printf("%u %g %g %g %g %g", o.classId, o.left, o.top, o.width, o.height,
                o.detectionConfidence);
#if DEEPSTREAM_MAJOR >= 9
    std::printf(" %.3f", o.rotation_angle);
#endif
    std::printf("\n");
  }
  layers.pop_back();
  return parse(layers, {320, 200}, {}, objects);
}
