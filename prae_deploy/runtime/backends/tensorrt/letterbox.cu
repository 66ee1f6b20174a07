// `runtime/preprocessing.py` on the GPU: one thread for each pixel of the network's input.

// A BGR image and its `LetterboxTransform`, in device memory so that one CUDA graph fits all sizes.
struct Frame {
  const unsigned char* pixels;
  long long image_height, image_width, height, width, top, left;
};

// The two pixels on either side of a sample, as in OpenCV's bilinear resize.
struct Taps {
  long long first, second;
  float weight;

  __device__ Taps(long long position, long long size, long long image_size) {
    // In integers, since a float has too few bits for the fraction in a large image.
    const long long twice = (2 * position + 1) * image_size - size;
    first = twice < 0 ? 0 : twice / (2 * size);
    second = first + 1 < image_size ? first + 1 : first;
    weight = twice < 0 ? 0.f : float(twice % (2 * size)) / float(2 * size);
  }

  __device__ float mix(float a, float b) const { return a + (b - a) * weight; }
};

// `scaling` holds three means and then three deviations.
extern "C" __global__ void prae_letterbox(const Frame* frames, const float* scaling, float* tensor,
                                          int rows, int columns, int channels, int channels_last,
                                          int rgb, int pad) {
  const int pixel = blockIdx.x * blockDim.x + threadIdx.x, area = rows * columns;
  if (pixel >= area) return;
  const Frame frame = frames[blockIdx.y];
  const long long y = pixel / columns - frame.top, x = pixel % columns - frame.left;

  float bgr[3] = {float(pad), float(pad), float(pad)};
  if (y >= 0 && y < frame.height && x >= 0 && x < frame.width) {
    const Taps down(y, frame.height, frame.image_height), across(x, frame.width, frame.image_width);
    for (int c = 0; c < 3; ++c) {
      const unsigned char* upper = frame.pixels + 3 * down.first * frame.image_width + c;
      const unsigned char* lower = frame.pixels + 3 * down.second * frame.image_width + c;
      bgr[c] =
          floorf(0.5f + down.mix(across.mix(upper[3 * across.first], upper[3 * across.second]),
                                 across.mix(lower[3 * across.first], lower[3 * across.second])));
    }
  }

  float* image = tensor + (long long)blockIdx.y * channels * area;
  for (int c = 0; c < channels; ++c) {
    const float grey = floorf(0.5f + 0.114f * bgr[0] + 0.587f * bgr[1] + 0.299f * bgr[2]);
    const float value = channels == 1 ? grey : bgr[rgb ? 2 - c : c];
    image[channels_last ? pixel * channels + c : c * area + pixel] =
        (value - scaling[c]) / scaling[3 + c];
  }
}
