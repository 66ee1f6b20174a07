// Vectors as wide as this translation unit's instruction set, and helper functions for them.
#pragma once

#if defined(__SSE2__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#include "cpu/columns.h"

namespace prae::cpu {
namespace {

#if defined(__AVX512F__)
constexpr int kLanes = 16;
#elif defined(__AVX2__)
constexpr int kLanes = 8;
#else
constexpr int kLanes = 4;
#endif

using Floats = float __attribute__((vector_size(4 * kLanes)));
using Ints = IntOf<Floats>;
using Words = u32 __attribute__((vector_size(4 * kLanes)));
using Boxes = BoxOf<Floats>;

PRAE_INLINE Ints get_lane_indices() {
  Ints numbers{};
  for (int lane = 0; lane < kLanes; ++lane) numbers[lane] = lane;
  return numbers;
}

// A bit for each of the first `count` lanes.
PRAE_INLINE u32 mask_first_lanes(int count) { return (1u << minimum(count, kLanes)) - 1; }

// A bit for each lane in which a > b.
PRAE_INLINE u32 mask_greater(Floats a, Floats b) {
#if defined(__AVX512F__)
  return _mm512_cmp_ps_mask(a, b, _CMP_GT_OQ);
#elif defined(__AVX2__)
  return _mm256_movemask_ps(Floats(a > b));
#elif defined(__SSE2__)
  return _mm_movemask_ps(Floats(a > b));
#else
  const Ints bits = (a > b) & Ints{1, 2, 4, 8};
  return bits[0] + bits[1] + bits[2] + bits[3];
#endif
}
PRAE_INLINE u32 mask_greater(Floats a, float b) { return mask_greater(a, splat<Floats>(b)); }
PRAE_INLINE u32 mask_where(Ints condition) {
  return mask_greater(condition ? splat<Floats>(1.f) : Floats{}, 0.f);
}

template <class Visit>
PRAE_INLINE void for_each_bit(u64 bits, const Visit& visit) {
  for (; bits; bits &= bits - 1) visit(__builtin_ctzll(bits));
}

// Every lane of the result combines all lanes.
template <class Vector, class Combine>
PRAE_INLINE Vector fold(Vector lanes, const Combine& combine) {
#pragma GCC unroll 4
  for (int step = kLanes / 2; step; step /= 2) {
    Vector partners{};
#pragma GCC unroll 16
    for (int lane = 0; lane < kLanes; ++lane) partners[lane] = lanes[lane ^ step];
    lanes = combine(lanes, partners);
  }
  return lanes;
}

PRAE_INLINE Ints load(const int* from) {
  Ints lanes;
  memcpy(&lanes, from, sizeof lanes);
  return lanes;
}

PRAE_INLINE Floats load(const float* from) {
  Floats lanes;
  memcpy(&lanes, from, sizeof lanes);
  return lanes;
}

template <class Vector, class T>
PRAE_INLINE void store(T* to, Vector lanes) {
  memcpy(to, &lanes, sizeof lanes);
}

template <class AnyBox>
PRAE_INLINE auto load(const Columns<AnyBox>& boxes, int offset) {
  return boxes.template map<Floats>([&](const float* column) { return load(column + offset); });
}

template <class AnyBox>
PRAE_INLINE auto splat_box(const Columns<AnyBox>& boxes, int index) {
  return boxes.template map<Floats>(
      [&](const float* column) { return splat<Floats>(column[index]); });
}

template <class AnyBox, class AnyBoxes>
PRAE_INLINE void store(const Columns<AnyBox> columns, int offset, const AnyBoxes& boxes) {
  columns.write_each(boxes, [&](float* column, Floats values) { store(column + offset, values); });
}

// `count` values, `stride` apart; the other lanes are zero.
template <class T>
PRAE_INLINE Floats gather(const T* from, i64 stride, int count) {
  float values[kLanes] = {};
  for (int lane = 0; lane < count; ++lane) values[lane] = to_float(from[lane * stride]);
  return load(values);
}

PRAE_INLINE Floats load(const Half* from) {
#if defined(__AVX512F__)
  return _mm512_maskz_cvtph_ps(0xffff, _mm256_loadu_si256(reinterpret_cast<const __m256i*>(from)));
#elif defined(__AVX2__)
  return _mm256_cvtph_ps(_mm_loadu_si128(reinterpret_cast<const __m128i*>(from)));
#elif defined(__aarch64__)
  return vcvt_f32_f16(vreinterpret_f16_u16(vld1_u16(&from->bits)));
#else
  return gather(from, 1, kLanes);
#endif
}

// As `gather`, but faster where the values are consecutive.
template <class T>
PRAE_INLINE Floats load(const T* from, i64 stride, int count) {
  if (stride == 1 && count == kLanes) return load(from);
#if defined(__AVX512F__)
  if constexpr (sizeof(T) == sizeof(float)) {
    if (stride == 1) return _mm512_maskz_loadu_ps(mask_first_lanes(count), from);
  }
#endif
  return gather(from, stride, count);
}

// Stores a u64 for each lane, from its two halves.
PRAE_INLINE void store_joined(u64* to, Ints upper, Ints lower) {
  using Wide = u64 __attribute__((vector_size(8 * kLanes)));
  const Wide joined = __builtin_convertvector(Words(upper), Wide) << 32 |
                      __builtin_convertvector(Words(lower), Wide);
  memcpy(to, &joined, sizeof joined);
}

// Moves the chosen lanes to the front.
PRAE_INLINE Ints compress(Ints lanes, u32 chosen) {
#if defined(__AVX512F__)
  return Ints(_mm512_maskz_compress_epi32(chosen, __m512i(lanes)));
#else
  static constexpr struct Orders {
    int of[1 << kLanes][kLanes] = {};
    constexpr Orders() {
      for (int bits = 0; bits < 1 << kLanes; ++bits) {
        for (int lane = 0, count = 0; lane < kLanes; ++lane) {
          if (bits >> lane & 1) of[bits][count++] = lane;
        }
      }
    }
  } kOrders;
#if defined(__AVX2__)
  return Ints(_mm256_permutevar8x32_epi32(__m256i(lanes), __m256i(load(kOrders.of[chosen]))));
#else
  const int* order = kOrders.of[chosen];
  return Ints{lanes[order[0]], lanes[order[1]], lanes[order[2]], lanes[order[3]]};
#endif
#endif
}

// Appends `first + lane` for the chosen lanes, and returns their number. It writes a whole vector.
PRAE_INLINE int append(int* to, int first, u32 chosen) {
  store(to, compress(get_lane_indices(), chosen) + first);
  return __builtin_popcount(chosen);
}

// Calls `append` with `get_first(n)` and `get_chosen(n)` for each n below `vector_count`, and
// returns the total.
//
// A load may have to wait for the addresses of earlier stores, and those of `append` depend on the
// masks. So masks are computed in batches, with no store between them.
template <class GetFirst, class GetChosen>
PRAE_INLINE int append_all(int* to, int vector_count, const GetFirst& get_first,
                           const GetChosen& get_chosen) {
  constexpr int kBatchSize = 64 / kLanes;
  int count = 0;
  for (int begin = 0; begin < vector_count; begin += kBatchSize) {
    const int end = minimum(begin + kBatchSize, vector_count);
    u64 masks = 0;
    for (int n = end - 1; n >= begin; --n) masks = masks << kLanes | get_chosen(n);
    for (int n = begin; n < end; ++n, masks >>= kLanes)
      count += append(to + count, get_first(n), masks & mask_first_lanes(kLanes));
  }
  return count;
}

}  // namespace
}  // namespace prae::cpu

template <>
PRAE_INLINE prae::cpu::Floats prae::square_root(cpu::Floats x) {
#if defined(__AVX512F__)
  return _mm512_maskz_sqrt_ps(0xffff, x);
#elif defined(__AVX2__)
  return _mm256_sqrt_ps(x);
#elif defined(__SSE2__)
  return _mm_sqrt_ps(x);
#elif defined(__aarch64__)
  return vsqrtq_f32(x);
#else
  return cpu::Floats{sqrtf(x[0]), sqrtf(x[1]), sqrtf(x[2]), sqrtf(x[3])};
#endif
}
