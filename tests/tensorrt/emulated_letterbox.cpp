// The shipped letterbox kernel over the shim, for `tests/mocks/cupy.py`.

#include <cuda_runtime.h>
#include <math.h>

#include "../../prae_deploy/runtime/backends/tensorrt/letterbox.cu"

extern "C" [[gnu::visibility("default")]] void launch(int blocks, int batch, int threads,
                                                      const Frame* frames, const float* scaling,
                                                      float* tensor, int rows, int columns,
                                                      int channels, int last, int rgb, int pad) {
  shim::run_grid(dim3(blocks, batch), threads, [&] {
    prae_letterbox(frames, scaling, tensor, rows, columns, channels, last, rgb, pad);
  });
}
