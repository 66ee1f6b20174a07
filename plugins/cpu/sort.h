// Sorting 64-bit keys, which comparison sorts do slowly: half their branches are mispredicted.
#pragma once

#include "core/lanes.h"

namespace prae::cpu {

// Both sort in descending order. `scratch` needs a capacity of `count` keys.

// Stable, by the upper 32 bits alone.
void sort_by_upper_half(u64* keys, int count, u64* scratch);

// Moves the `max_count` largest keys to the front, and returns their count.
int sort_largest(u64* keys, int count, int max_count, u64* scratch);

}  // namespace prae::cpu
