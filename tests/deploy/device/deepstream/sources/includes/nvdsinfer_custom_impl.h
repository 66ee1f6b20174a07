// The names that the box parser takes from DeepStream, for testing it where that is absent.
#pragma once

enum NvDsInferDataType { FLOAT, HALF, INT8, INT32 };

struct NvDsInferLayerInfo {
  NvDsInferDataType dataType;
  const char* layerName;
  void* buffer;
};

struct NvDsInferNetworkInfo {
  unsigned width, height;
};

struct NvDsInferParseDetectionParams {};

struct NvDsInferObjectDetectionInfo {
  unsigned classId;
  float left, top, width, height, detectionConfidence;
#if DEEPSTREAM_MAJOR >= 9
  float rotation_angle;
#endif
};

#define CHECK_CUSTOM_PARSE_FUNC_PROTOTYPE(function)
