#include "cpu/sort.h"

#include <algorithm>
#include <functional>
#include <utility>

namespace prae::cpu {
namespace {

constexpr int kMaxDigitBits = 11;

int bit_width(u32 x) { return x ? 32 - __builtin_clz(x) : 0; }
u32 upper_half(u64 key) { return u32(key >> 32); }

// Keys as distances below the largest, which have no more bits than they need.
struct KeyRange {
  u32 max_value = 0;
  int bits;

  KeyRange(const u64* keys, int count) {
    u32 min_value = ~0u;
    for (int n = 0; n < count; ++n) {
      max_value = std::max(max_value, upper_half(keys[n]));
      min_value = std::min(min_value, upper_half(keys[n]));
    }
    bits = bit_width(max_value - min_value);
  }
  u32 distance(u64 key) const { return max_value - upper_half(key); }
};

// Calls `visit(key, get_index(key))` for each key in order. A batch's indices are all computed
// first, so that their loads do not wait for the visitor's store addresses: see `append_all`.
template <class GetIndex, class Visit>
PRAE_INLINE void for_each_indexed(const u64* keys, int count, const GetIndex& get_index,
                                  const Visit& visit) {
  constexpr int kBatchSize = 8;
  int first = 0;
  for (; first + kBatchSize <= count; first += kBatchSize) {
    u32 indices[kBatchSize];
    for (int n = 0; n < kBatchSize; ++n) indices[n] = get_index(keys[first + n]);
    for (int n = 0; n < kBatchSize; ++n) visit(keys[first + n], indices[n]);
  }
  for (; first < count; ++first) visit(keys[first], get_index(keys[first]));
}

// Drops keys that cannot be among the `max_count` largest, and returns how many are left.
int drop_smallest(u64* keys, int count, int max_count) {
  constexpr int kBits = 8;
  const KeyRange range(keys, count);
  const int shift = std::max(range.bits - kBits, 0);
  int sizes[1 << kBits] = {};
  const auto get_digit = [&](u64 key) { return range.distance(key) >> shift; };
  for_each_indexed(keys, count, get_digit, [&](u64, u32 digit) { ++sizes[digit]; });
  u32 last = 0;
  for (int seen = sizes[0]; seen < max_count; seen += sizes[last]) ++last;
  int kept = 0;
  for_each_indexed(keys, count, get_digit, [&](u64 key, u32 digit) {
    keys[kept] = key;
    kept += digit <= last;
  });
  return kept;
}

int get_digit_bits(int count) { return std::clamp(bit_width(count), 4, kMaxDigitBits); }

// A stable radix sort by depth, ignoring its bits below `lowest`.
void sort_by_distance(u64* keys, int count, const KeyRange range, int lowest, u64* scratch) {
  if (range.bits <= lowest) return;
  const int passes = ceil_div(range.bits - lowest, get_digit_bits(count));
  const int bits = ceil_div(range.bits - lowest, passes), digits = 1 << bits;
  u64 *from = keys, *to = scratch;
  for (int shift = lowest; shift < range.bits; shift += bits) {
    const auto digit = [&](u64 key) { return range.distance(key) >> shift & (digits - 1); };
    int starts[1 << kMaxDigitBits];
    std::fill_n(starts, digits, 0);
    for_each_indexed(from, count, digit, [&](u64, u32 index) { ++starts[index]; });
    for (int n = 0, total = 0; n < digits; ++n) total += std::exchange(starts[n], total);
    for_each_indexed(
        from, count, [&](u64 key) { return starts[digit(key)]++; },
        [&](u64 key, u32 index) { to[index] = key; });
    std::swap(from, to);
  }
  if (from != keys) std::copy_n(from, count, keys);
}

}  // namespace

void sort_by_upper_half(u64* keys, int count, u64* scratch) {
  if (count > 1) sort_by_distance(keys, count, KeyRange(keys, count), 0, scratch);
}

int sort_largest(u64* keys, int count, int max_count, u64* scratch) {
  if (count > max_count + max_count / 4) count = drop_smallest(keys, count, max_count);
  // Two digits leave few keys out of order, and those only among their equals in both.
  const KeyRange range(keys, count);
  const int lowest = std::max(range.bits - 2 * get_digit_bits(count), 0);
  if (count > 1) sort_by_distance(keys, count, range, lowest, scratch);
  for (int n = 1; n < count; ++n) {
    if (keys[n - 1] > keys[n]) continue;
    const u32 distance = range.distance(keys[n]) >> lowest;
    int start = n - 1, end = n + 1;
    while (start > 0 && range.distance(keys[start - 1]) >> lowest == distance) --start;
    while (end < count && range.distance(keys[end]) >> lowest == distance) ++end;
    std::sort(keys + start, keys + end, std::greater<>());
    n = end;
  }
  return std::min(count, max_count);
}

}  // namespace prae::cpu
