#pragma once

#include <algorithm>

#include "core/problem.h"

namespace prae::cpu {

// Records an image's count and zeroes its unused rows, which may hold an earlier image's.
inline void finalize_rows(const PaddedDetections& out, int image, int count, int max_detections,
                          int num_extras) {
  const i64 first = i64(image) * max_detections + count, unused = max_detections - count;
  out.count[image] = count;
  std::fill_n(out.boxes + 4 * first, 4 * unused, 0.f);
  std::fill_n(out.scores + first, unused, 0.f);
  std::fill_n(out.classes + first, unused, 0);
  std::fill_n(out.indices + first, unused, 0);
  if (num_extras) std::fill_n(out.extras + first * num_extras, unused * num_extras, 0.f);
}

}  // namespace prae::cpu
