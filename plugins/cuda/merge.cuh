// P-NMS, a block for each image and a warp for each class: merging is greedy, so a class is serial.
#pragma once

#include "core/merging.h"
#include "core/messages.h"
#include "cuda/block.cuh"

namespace prae::cuda {

class Merger {
 public:
  PRAE_DEVICE explicit Merger(const MergeArguments& arguments)
      : problem_(arguments.problem),
        boxes_{problem_, image_index()},
        keys_by_position_(arguments.keys_by_position + boxes_.at(0)),
        keys_(arguments.keys + boxes_.at(0)),
        class_ends_(arguments.class_ends + boxes_.at(0)),
        joined_(arguments.joined + boxes_.at(0)),
        group_scores_(arguments.group_scores + boxes_.at(0)),
        group_boxes_(arguments.group_boxes + boxes_.at(0)) {}

  PRAE_DEVICE void run() const {
    const int size = sort();
    for (int slot = thread_index() / kWarp; slot < size; slot += block_size() / kWarp) {
      merge_class(slot, class_ends_[slot]);
    }
    __syncthreads();
    report(size);
  }

 private:
  // A rank sort: each box counts its predecessors. Returns the number of valid boxes.
  PRAE_DEVICE int sort() const {
    int valid_count = 0;
    for (int position = thread_index(); position < boxes_.size(); position += block_size()) {
      keys_by_position_[position] = boxes_.key(position);
      valid_count += keys_by_position_[position] != 0;
    }
    const int size = block_scan(valid_count).total;
    for (int position = thread_index(); position < boxes_.size(); position += block_size()) {
      const u64 key = keys_by_position_[position];
      if (!key) continue;
      const int class_index = boxes_.class_index(position);
      int before_class = 0, in_class = 0, higher_count = 0;
      for (int other = 0; other < boxes_.size(); ++other) {
        const u64 other_key = keys_by_position_[other];
        const bool same = other_key && boxes_.class_index(other) == class_index;
        before_class += other_key && boxes_.class_index(other) < class_index;
        in_class += same;
        higher_count += same && other_key > key;
      }
      const int slot = before_class + higher_count;
      keys_[slot] = key;
      class_ends_[slot] = higher_count == 0 ? slot + in_class : 0;
      joined_[slot] = false;
      group_scores_[slot] = 0;
    }
    __syncthreads();
    return size;
  }

  // Lanes test 32 boxes at a time. Each keeps its own copy of the group, so none has to share it.
  PRAE_DEVICE void merge_class(int begin, int end) const {
    const int lane = thread_index() % kWarp;
    for (int leader = begin; leader < end; ++leader) {
      if (joined_[leader]) continue;
      Group group(boxes_, keys_[leader]);
      for (int base = leader + 1; base < end; base += kWarp) {
        const int own = base + lane;
        const bool overlaps =
            own < end && !joined_[own] && group.overlaps(boxes_.box(get_position(keys_[own])));
        for (u32 lanes = __ballot_sync(kWholeWarp, overlaps); lanes; lanes &= lanes - 1) {
          const int slot = base + __ffsll(lanes) - 1;
          if (group.join(keys_[slot]) && slot == own) joined_[own] = true;
        }
      }
      if (lane == 0) group_scores_[leader] = group.score(), group_boxes_[leader] = group.box();
      __syncwarp();
    }
  }

  PRAE_DEVICE void report(int size) const {
    const float threshold = get_score_threshold(problem_);
    int detection_count = 0;
    for (int slot = thread_index(); slot < size; slot += block_size()) {
      const RankedScore<float, u64> self{group_scores_[slot], keys_[slot]};
      if (!(self.score > threshold)) continue;
      ++detection_count;
      int higher_count = 0;
      for (int other = 0; other < size; ++other) {
        higher_count += RankedScore<float, u64>{group_scores_[other], keys_[other]}.outranks(self);
      }
      if (higher_count >= problem_.max_detections) continue;
      const int position = get_position(keys_[slot]);
      write_row(problem_.out, i64(image_index()) * problem_.max_detections + higher_count,
                group_boxes_[slot], self.score, boxes_.class_index(position), position);
    }
    finalize_rows(problem_.out, block_scan(detection_count).total, problem_.max_detections, 0);
  }

  const MergeProblem& problem_;
  const MemberBoxes boxes_;
  u64 *const keys_by_position_, *const keys_;
  int *const class_ends_, *const joined_;
  float* const group_scores_;
  Box* const group_boxes_;
};

}  // namespace prae::cuda
