// Arithmetic primitives for the formulas, portable across g++, clang, nvcc and NVRTC.
//
// Formulas are templates over F, which is `float` in a CUDA thread and a vector of floats on the
// CPU. They use only operations that IEEE 754 fixes, and are built without fused multiply-add, so
// every back end computes the same bits.
#pragma once

#ifndef __CUDACC_RTC__
#include <math.h>
#include <string.h>
#endif

#ifdef __CUDACC__
#define PRAE_INLINE __host__ __device__ __forceinline__
#else
// A copy left out of line could be compiled for AVX-512 and then called on any processor.
#define PRAE_INLINE inline __attribute__((always_inline))
#endif

namespace prae {

// NVRTC has no <cstdint>.
using i64 = long long;
using u64 = unsigned long long;
using u32 = unsigned int;

constexpr float kMaxFloat = 3.402823466e38f;

// `int`, or a vector of as many ints as F has floats.
template <class F>
using IntOf = decltype((F{} < F{}) + 0);

template <class To, class From>
PRAE_INLINE To bit_cast(const From& from) {
  static_assert(sizeof(To) == sizeof(From), "sizes must match");
  To to;
  memcpy(static_cast<void*>(&to), &from, sizeof to);
  return to;
}

template <class F, class Scalar>
PRAE_INLINE F splat(Scalar x) {
  return x - F{};
}

// Both return `b` if either is NaN, as x86's instructions do.
template <class F>
PRAE_INLINE F minimum(F a, F b) {
  return a < b ? a : b;
}
template <class F>
PRAE_INLINE F maximum(F a, F b) {
  return a > b ? a : b;
}

template <class F>
PRAE_INLINE F absolute(F x) {
  return maximum(x, -x);
}

template <class F>
PRAE_INLINE F square(F x) {
  return x * x;
}

// `cpu/simd.h` specializes it for vectors.
template <class F>
PRAE_INLINE F square_root(F x) {
  return sqrtf(x);
}

template <class F>
PRAE_INLINE auto is_finite(F x) {
  return x - x == F{};
}

PRAE_INLINE constexpr int ceil_div(int a, int b) { return (a + b - 1) / b; }

// An IEEE binary16 number in memory.
struct Half {
  unsigned short bits;
};

PRAE_INLINE float to_float(float x) { return x; }
PRAE_INLINE float to_float(Half x) {
#ifdef __CUDA_ARCH__
  float wide;
  asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(x.bits));
  return wide;
#else
  const u32 sign = u32(x.bits & 0x8000) << 16, rest = x.bits & 0x7fff;
  const u32 rebias = rest >= 0x7c00 ? 0x70000000 : 0x38000000;
  const u32 subnormal = bit_cast<u32>(float(rest) * 0x1p-24f);
  return bit_cast<float>(sign | (rest < 0x400 ? subnormal : (rest << 13) + rebias));
#endif
}

// Adding this rounds to an integer, and leaves it in the low bits.
constexpr float kRounder = 0x1.8p23f;

// e^x to about one unit in the last place. The libraries' versions differ between devices.
template <class F>
PRAE_INLINE F exponential(F x) {
  // At these ends the power of two below is exactly 0 and infinity. NaN passes through.
  x = minimum(splat<F>(89.f), maximum(splat<F>(-88.f), x));
  const F rounded = x * 1.44269504f + kRounder;
  const F n = rounded - kRounder;
  const F r = (x - n * 0.693359375f) + n * 2.12194440e-4f;
  F series = r * (1.f / 720) + 1.f / 120;
  series = (series * r + 1.f / 24) * r + 1.f / 6;
  series = ((series * r + 0.5f) * r + 1.f) * r + 1.f;
  const IntOf<F> exponent = ((bit_cast<IntOf<F>>(rounded) & 0xff) + 127) & 0xff;
  return series * bit_cast<F>(exponent << 23);
}

template <class F>
PRAE_INLINE F sigmoid(F x) {
  return 1.f / (1.f + exponential(-x));
}

template <class F>
struct ReducedAngle {
  IntOf<F> quarter_turns;  // Modulo 4.
  F remainder;             // From −π/4 to π/4.
};

// π/2 is subtracted in three parts, whose multiples are exact up to about 12,000 radians. Beyond
// that the remainder loses precision, but stays in its range.
template <class F>
PRAE_INLINE ReducedAngle<F> reduce_angle(F angle) {
  const F rounded = angle * 0.636619772f + kRounder;
  const F n = rounded - kRounder;
  const F remainder = ((angle - n * 1.5703125f) - n * 4.83751297e-4f) - n * 7.54978995e-8f;
  return {bit_cast<IntOf<F>>(rounded) & 3,
          minimum(maximum(remainder, splat<F>(-0.79f)), splat<F>(0.79f))};
}

template <class F>
struct Rotation {
  F cos, sin;
};

// Taylor series, to about one unit in the last place.
template <class F>
PRAE_INLINE Rotation<F> compute_rotation(F angle) {
  const ReducedAngle<F> reduced = reduce_angle(angle);
  const F r = reduced.remainder, z = r * r;
  const F sin = r + r * z * (((z * (1.f / 362880) - 1.f / 5040) * z + 1.f / 120) * z - 1.f / 6);
  const F cos = 1.f + z * (((z * (1.f / 40320) - 1.f / 720) * z + 1.f / 24) * z - 0.5f);
  const auto is_odd = (reduced.quarter_turns & 1) != 0;
  const F x = is_odd ? -sin : cos, y = is_odd ? cos : sin;
  const auto is_opposite = reduced.quarter_turns > 1;
  return {is_opposite ? -x : x, is_opposite ? -y : y};
}

}  // namespace prae
