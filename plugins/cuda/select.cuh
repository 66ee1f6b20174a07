// Step 1, a block for each tile of anchors: read its scores once, and decode the survivors.
#pragma once

#include "cuda/block.cuh"

namespace prae::cuda {

PRAE_DEVICE void prefetch([[maybe_unused]] const void* address) {
#ifdef __CUDA_ARCH__
  asm volatile("prefetch.L1 [%0];" ::"l"(address));
#endif
}

// Arrays are indexed by the anchor's offset in the tile.
struct TileState {
  u64 best_keys[kMaxTileAnchors];  // 0 if the anchor is not selected.
  float objectness[kMaxTileAnchors];
  float distances[kMaxTileAnchors][4];
  int objects[kMaxTileAnchors];  // The offsets of the anchors whose objectness passes.
  int object_count, key_count, has_invalid_box, faults;
};

template <class T, class Geometry>
class Tile {
 public:
  PRAE_DEVICE Tile(const ClusterArguments& arguments, TileState& state)
      : arguments_(arguments),
        problem_(arguments.problem),
        head_(problem_.head),
        state_(state),
        index_(i64(image_index()) * arguments.tile_count + blockIdx.x),
        keys_(arguments.tile_keys + index_ * arguments.tile_capacity),
        threshold_(get_thresholds(problem_).candidate),
        raw_threshold_(get_raw_threshold(head_, threshold_)) {
    int level = 0, first_tile = 0;
    while (int(blockIdx.x) >= arguments.level_end_tiles[level]) {
      first_tile = arguments.level_end_tiles[level++];
    }
    level_ = &head_.levels[level];
    first_ = (int(blockIdx.x) - first_tile) << arguments.tile_shift;
    count_ = minimum(level_->anchors - first_, 1 << arguments.tile_shift);
  }

  PRAE_DEVICE void select() const {
    initialize_state();
    for_each_pair([&](int offset, u64 key) {
      if (problem_.multi_label && !passes_class_filters(offset, key)) return;
      atomicMax(&state_.best_keys[offset], key);
      if (problem_.multi_label) append(key);
    });
    __syncthreads();
    if (head_.coding == BoxCoding::kDistribution) decode_distances();
    if (thread_index() < count_ && state_.best_keys[thread_index()]) decode(thread_index());
    __syncthreads();
    int key_count = state_.key_count;
    if (problem_.multi_label && (state_.has_invalid_box || key_count > arguments_.tile_capacity)) {
      key_count = reselect();
    }
    if (thread_index() == 0) arguments_.summaries[index_] = {key_count, state_.faults};
  }

 private:
  static constexpr int kPackSize = 16 / sizeof(T);

  PRAE_DEVICE Anchor<T> anchor(int offset) const {
    return {head_, *level_, image_index(), first_ + offset};
  }

  // Also lists the anchors whose objectness passes, and prefetches what later steps will read.
  PRAE_DEVICE void initialize_state() const {
    const int offset = thread_index();
    if (offset == 0) {
      state_.object_count = head_.has_objectness ? 0 : count_;
      state_.key_count = state_.has_invalid_box = state_.faults = 0;
    }
    if (offset < count_) {
      state_.best_keys[offset] = 0, state_.objectness[offset] = 1.f,
      state_.objects[offset] = offset;
    }
    __syncthreads();
    if (!head_.has_objectness) {
      // With many classes, four more channels add little traffic.
      const bool is_cheap = head_.bins == 1 && !head_.per_class_boxes && head_.num_classes >= 32;
      if (is_cheap && offset / 4 < count_) {
        prefetch(level_->boxes.template at<T>(image_index(), first_ + offset / 4, offset % 4));
      }
      return;
    }
    if (offset < count_) {
      const float raw = anchor(offset).read(level_->objectness, 0);
      if ((state_.objectness[offset] = activate(head_, raw)) > threshold_) {
        state_.objects[atomicAdd(&state_.object_count, 1)] = offset;
        check_raw_score(raw);
      }
    }
    __syncthreads();
  }

  // Calls `visit(offset, key)` for each (anchor, class) pair above the threshold. Consecutive
  // threads read consecutive addresses, 16 bytes each where the alignment allows.
  template <class Visit>
  PRAE_DEVICE void for_each_pair(const Visit& visit) const {
    constexpr int kPackShift = sizeof(T) == 4 ? 2 : 3;
    const View& scores = level_->scores;
    const bool aligned = reinterpret_cast<u64>(scores.at<T>(image_index(), first_)) % 16 == 0;
    if (aligned && scores.anchor_stride == 1 && (scores.channel_stride | count_) % kPackSize == 0) {
      scan<kPackSize, 1>(map_anchors_first(arguments_.tile_shift - kPackShift), visit);
    } else if (aligned && scores.channel_stride == 1 &&
               (scores.anchor_stride | head_.num_classes) % kPackSize == 0) {
      scan<1, kPackSize>(map_classes_first(head_.has_objectness ? 4 : 2), visit);
    } else {
      scan_scalars(visit);
    }
  }

  template <class Visit>
  PRAE_DEVICE void scan_scalars(const Visit& visit) const {
    const bool has_rows = level_->scores.channel_stride == 1 && head_.num_classes >= 8;
    scan<1, 1>(has_rows ? map_classes_first(4) : map_anchors_first(arguments_.tile_shift), visit);
  }

  // This thread's share of the tile, in packs: every `anchor_step`-th by every `class_step`-th.
  struct ThreadMap {
    int first_anchor, anchor_step, first_class, class_step;
  };

  PRAE_DEVICE static ThreadMap map_anchors_first(int shift) {
    return {thread_index() & ((1 << shift) - 1), 1 << shift, thread_index() >> shift,
            block_size() >> shift};
  }
  PRAE_DEVICE static ThreadMap map_classes_first(int shift) {
    const ThreadMap map = map_anchors_first(shift);
    return {map.first_class, map.class_step, map.first_anchor, map.anchor_step};
  }

  // A *pack* is one load, of kAnchors consecutive anchors or of kClasses consecutive classes.
  template <int kAnchors, int kClasses, class Visit>
  PRAE_DEVICE void scan(const ThreadMap& map, const Visit& visit) const {
    // Loads are issued kInFlight at a time, so that their latencies overlap.
    constexpr int kSize = kAnchors * kClasses, kInFlight = kSize == 8 ? 3 : 5;
    struct alignas(kSize * sizeof(T)) Pack {
      T values[kSize];
    };
    const View& scores = level_->scores;
    const int classes = head_.num_classes, class_step = map.class_step * kClasses;
    const int pack_count = kAnchors > 1 ? count_ / kAnchors : state_.object_count;
    PRAE_NO_UNROLL
    for (int pack = map.first_anchor; pack < pack_count; pack += map.anchor_step) {
      const int offset = kAnchors > 1 ? pack * kAnchors : state_.objects[pack];
      if (kAnchors > 1 && head_.has_objectness && !has_object<kAnchors>(offset)) continue;
      const T* const row = scores.at<T>(image_index(), first_ + offset);
      const auto get_address = [&](int class_index) {
        return row + i64(class_index) * (kClasses > 1 ? 1 : scores.channel_stride);
      };
      PRAE_NO_UNROLL
      for (int first = map.first_class * kClasses; first < classes;
           first += kInFlight * class_step) {
        Pack loaded[kInFlight];
        PRAE_UNROLL
        for (int n = 0; n < kInFlight; ++n) {
          const int class_index = minimum(first + n * class_step, classes - kClasses);
          loaded[n] = *reinterpret_cast<const Pack*>(get_address(class_index));
        }
        u32 passing = 0;
        PRAE_UNROLL
        for (int n = 0; n < kInFlight * kSize; ++n) {
          passing |= u32(to_float(loaded[n / kSize].values[n % kSize]) > raw_threshold_) << n;
        }
        // The few that pass are read again from the cache: indexing `loaded` would spill it.
        for (; passing; passing &= passing - 1) {
          const u32 n = __ffs(passing) - 1;
          const int class_index = first + n / kSize * class_step + n % kClasses;
          if (class_index >= classes) break;
          const float raw = to_float(get_address(class_index)[n % kAnchors]);
          const int own_offset = offset + n % kAnchors;
          const float score = activate(head_, raw) * state_.objectness[own_offset];
          if (!(score > threshold_)) continue;
          check_raw_score(raw);
          const int anchor_index = level_->first_anchor + first_ + own_offset;
          visit(own_offset, make_candidate_key(head_, score, anchor_index, class_index));
        }
      }
    }
  }

  template <int kAnchors>
  PRAE_DEVICE bool has_object(int offset) const {
    bool any = false;
    for (int n = 0; n < kAnchors; ++n) any |= state_.objectness[offset + n] > threshold_;
    return any;
  }

  PRAE_DEVICE void check_raw_score(float raw) const {
    if (!head_.logits && is_above_one(raw)) atomicOr(&state_.faults, kFaultNotProbabilities);
  }

  PRAE_DEVICE bool passes_class_filters(int offset, u64 key) const {
    return head_.labels || prae::passes_class_filters(problem_, anchor(offset),
                                                      get_class(head_, key), get_score(key));
  }

  PRAE_DEVICE void append(u64 key) const {
    const int slot = atomicAdd(&state_.key_count, 1);
    if (slot < arguments_.tile_capacity) keys_[slot] = key;
  }

  // A thread for each side of a selected box, since the rest of the block waits for the slowest.
  PRAE_DEVICE void decode_distances() const {
    PRAE_NO_UNROLL
    for (int n = thread_index(); n < 4 * count_; n += block_size()) {
      const int offset = n / 4, first = n % 4 * head_.bins;
      if (!state_.best_keys[offset]) continue;
      const auto channel = [&](int index) { return anchor(offset).read(level_->boxes, index); };
      // With the usual count as a constant, the loads and the exponentials overlap.
      state_.distances[offset][n % 4] =
          head_.bins == 16 ? compute_expected_distance<float>(channel, first, 16)
                           : compute_expected_distance<float>(channel, first, head_.bins);
    }
    __syncthreads();
  }

  PRAE_DEVICE typename Geometry::Box decode_box(int offset) const {
    const Anchor<T> own = anchor(offset);
    const float* const sides = state_.distances[offset];
    if constexpr (Geometry::kIsOriented) {
      return head_.coding == BoxCoding::kDistribution
                 ? decode_oriented_distance_box(head_, sides, own.angle(), own.column(), own.row(),
                                                level_->stride)
                 : own.oriented_box();
    } else {
      return head_.coding == BoxCoding::kDistribution
                 ? decode_distance_box(head_, sides, own.column(), own.row(), level_->stride)
                 : own.box();
    }
  }

  PRAE_DEVICE void decode(int offset) const {
    const u64 key = state_.best_keys[offset];
    if (!head_.per_class_boxes) {
      const typename Geometry::Box box = decode_box(offset);
      get_anchor_box<Geometry>(arguments_, key) = box;
      if (!box.is_finite()) {
        state_.best_keys[offset] = 0;
        atomicOr(&state_.has_invalid_box, 1);
        return;
      }
    }
    if (!problem_.multi_label && passes_class_filters(offset, key)) append(key);
  }

  // Rare: a box was not finite, or this tile alone has more than `max_candidates`.
  PRAE_DEVICE int reselect() const {
    const auto for_each_key = [&](const auto& visit) {
      scan_scalars([&](int offset, u64 key) {
        if (state_.best_keys[offset] && passes_class_filters(offset, key)) visit(key);
      });
    };
    int own = 0;
    for_each_key([&](u64) { ++own; });
    const int size = block_scan(own).total;
    if (size > 0) select_largest(minimum(size, arguments_.tile_capacity), for_each_key, keys_);
    return size;
  }

  const ClusterArguments& arguments_;
  const ClusterProblem& problem_;
  const Head& head_;
  TileState& state_;
  const i64 index_;
  u64* const keys_;
  const float threshold_, raw_threshold_;
  const Level* level_;
  int first_, count_;
};

}  // namespace prae::cuda
