// Sorts an image's candidates by group and location, so that a box is tested only against nearby
// ones. Only speed depends on the order.
#pragma once

#include "core/messages.h"
#include "cuda/gather.cuh"

namespace prae::cuda {

// One bucket's cells. A larger coordinate never has an earlier row or column, even out of range.
class Grid {
 public:
  PRAE_DEVICE Grid(const SpatialIndex& index, int group)
      : index_(index), first_(index.first_cells[group & (kBuckets - 1)]) {
    // A row's cells are consecutive, so narrow columns cost nothing, and each row costs a lookup.
    const int cells = index.first_cells[(group & (kBuckets - 1)) + 1] - first_;
    rows_ = 1 + cells / 256, columns_ = cells / rows_;
  }

  PRAE_DEVICE int column(float x) const {
    return step((x - index_.left) * index_.x_scale, columns_);
  }
  PRAE_DEVICE int row(float y) const { return step((y - index_.top) * index_.y_scale, rows_); }
  PRAE_DEVICE int cell(int row, int column) const { return first_ + row * columns_ + column; }
  PRAE_DEVICE int cell(const Point& center) const { return cell(row(center.y), column(center.x)); }

 private:
  PRAE_DEVICE static int step(float fraction, int steps) {
    return int(minimum(maximum(fraction * float(steps), 0.f), float(steps - 1)));
  }

  const SpatialIndex& index_;
  int first_, rows_, columns_;
};

// Calls `visit(begin, end)` for ranges of slots that contain every box of `group` that may pass
// `filter`.
template <class AnyBox, class Filter, class Visit>
PRAE_DEVICE void for_each_range(const SpatialIndex& index, const AnyBox& box, int group,
                                const Filter& filter, const Visit& visit) {
  if (!has_area(box)) return;
  const Grid grid(index, group);
  const auto [x, y] = get_center(box);
  const auto [dx, dy] = filter.get_max_center_distances(box);
  const int left = grid.column(x - dx), right = grid.column(x + dx), last = grid.row(y + dy);
  for (int row = grid.row(y - dy); row <= last; ++row) {
    visit(index.cell_starts[grid.cell(row, left)], index.cell_starts[grid.cell(row, right) + 1]);
  }
}

// The bounds of a set of centers, all as maxima.
struct Extent {
  float negated_left = -kMaxFloat, negated_top = -kMaxFloat;
  float right = -kMaxFloat, bottom = -kMaxFloat;

  PRAE_DEVICE void merge(const Extent& other) {
    negated_left = maximum(negated_left, other.negated_left), right = maximum(right, other.right);
    negated_top = maximum(negated_top, other.negated_top), bottom = maximum(bottom, other.bottom);
  }
};

// A counting sort. `index` is in shared memory.
template <class Geometry>
class IndexBuilder {
  using Box = typename Geometry::Box;

 public:
  PRAE_DEVICE IndexBuilder(const ClusterArguments& arguments, const Keys& chosen,
                           SpatialIndex& index)
      : arguments_(arguments), problem_(arguments.problem), chosen_(chosen), index_(index) {}

  // Writes the candidates and their index to the workspace.
  PRAE_DEVICE void build(const Candidates<Geometry>& candidates, SpatialIndex& stored_index) const {
    const bool sorted = chosen_.size > arguments_.unsorted_limit;
    if (sorted) {
      allocate_grids();
      count_cells();
    }
    for_each([&](int n, u64 key, const Box& box, int group) {
      // Each cell's start moves up to its end, which is the next cell's start.
      store_candidate(candidates, sorted ? atomicAdd(&get_next_cell_start(box, group), 1) : n, key,
                      box, group);
    });
    if (thread_index() == 0) index_.candidate_count = chosen_.size, index_.detection_count = 0;
    __syncthreads();
    const int words = sorted ? int(sizeof index_ / sizeof(int)) : 2;
    for (int n = thread_index(); n < words; n += block_size()) {
      reinterpret_cast<int*>(&stored_index)[n] = reinterpret_cast<int*>(&index_)[n];
    }
  }

 private:
  template <class Visit>
  PRAE_DEVICE void for_each(const Visit& visit) const {
    PRAE_NO_UNROLL
    for (int n = thread_index(); n < chosen_.size; n += block_size()) {
      const u64 key = chosen_.at[n];
      visit(n, key, load_box<Geometry>(arguments_, key), get_group(problem_, key));
    }
  }

  PRAE_DEVICE int& get_next_cell_start(const Box& box, int group) const {
    return index_.cell_starts[Grid(index_, group).cell(get_center(box)) + 1];
  }

  PRAE_DEVICE void allocate_grids() const {
    __shared__ float extents[kWarp][4];
    const int thread = thread_index();
    if (thread < kBuckets) index_.first_cells[thread] = 0;
    for (int cell = thread; cell <= kCells; cell += block_size()) index_.cell_starts[cell] = 0;
    __syncthreads();
    Extent extent;
    for_each([&](int, u64, const Box& box, int group) {
      const auto [x, y] = get_center(box);
      extent.merge({-x, -y, x, y});
      atomicAdd(&index_.first_cells[group & (kBuckets - 1)], 1);
    });
    Team().merge(extent);
    if (thread % kWarp == 0) memcpy(extents[thread / kWarp], &extent, sizeof extent);
    __syncthreads();
    if (thread < kWarp) {
      if (thread < block_size() / kWarp) extent = bit_cast<Extent>(extents[thread]);
      Team().merge(extent);
    }
    if (thread == 0) {
      index_.left = -extent.negated_left, index_.x_scale = 1 / (extent.right + extent.negated_left);
      index_.top = -extent.negated_top, index_.y_scale = 1 / (extent.bottom + extent.negated_top);
    }
    const i64 count = thread < kBuckets ? index_.first_cells[thread] : 0;
    const int extra_cells = minimum(chosen_.size, kCells - kBuckets);
    const Sums cells = block_scan(count ? 1 + int(count * extra_cells / chosen_.size) : 0);
    if (thread < kBuckets) index_.first_cells[thread] = cells.before;
    if (thread == 0) index_.first_cells[kBuckets] = cells.total;
    __syncthreads();
  }

  // Leaves each cell's start in the entry after its own.
  PRAE_DEVICE void count_cells() const {
    for_each([&](int, u64, const Box& box, int group) {
      atomicAdd(&get_next_cell_start(box, group), 1);
    });
    __syncthreads();
    const int cells = kCells / block_size();
    int* const thread_cells = index_.cell_starts + 1 + thread_index() * cells;
    int sum = 0;
    for (int n = 0; n < cells; ++n) sum += thread_cells[n];
    sum = block_scan(sum).before;
    for (int n = 0; n < cells; ++n) {
      const int count = thread_cells[n];
      thread_cells[n] = sum, sum += count;
    }
    __syncthreads();
  }

  const ClusterArguments& arguments_;
  const ClusterProblem& problem_;
  const Keys chosen_;
  SpatialIndex& index_;
};

}  // namespace prae::cuda
