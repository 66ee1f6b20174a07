// P-NMS: greedy merging, class by class.

#include <algorithm>
#include <numeric>

#include "core/merging.h"
#include "cpu/batch.h"
#include "cpu/box_tree.h"
#include "cpu/rows.h"
#include "cpu/run.h"
#include "cpu/sort.h"

namespace prae::cpu {
namespace {

// A box's *rank* is its index in descending score order.
struct Arrays {
  u64 *keys, *by_class, *groups, *scratch;
  Box* merged_by_rank;
  bool* is_merged;
  RankedBox* tree_boxes;
  BoxTree* tree_nodes;
  int* matches;

  Arrays(Arena& arena, int size)
      : keys(arena.allocate<u64>(size)),
        by_class(arena.allocate<u64>(size)),
        groups(arena.allocate<u64>(size)),
        scratch(arena.allocate<u64>(size)),
        merged_by_rank(arena.allocate<Box>(size)),
        is_merged(arena.allocate<bool>(size)),
        tree_boxes(arena.allocate<RankedBox>(size)),
        tree_nodes(arena.allocate<BoxTree>(size)),
        matches(arena.allocate<int>(size)) {}
};

int get_rank(u64 class_key) { return int(u32(class_key)); }

// The boxes of one class. `weighted` takes only the best match of each member, so it has a tree
// for each member; `paper` takes every match from a single tree.
class ClassIndex {
 public:
  ClassIndex(const MemberBoxes& boxes, const Arrays& arrays, const u64* class_keys, int count)
      : boxes_(boxes),
        arrays_(arrays),
        tree_count_(boxes.problem.weighted ? boxes.problem.members : 1) {
    int ends[kMaxMembers];  // A counting sort by tree.
    std::fill_n(ends, tree_count_, 0);
    for (int n = 0; n < count; ++n) ++ends[get_tree_index(get_rank(class_keys[n]))];
    int starts[kMaxMembers];
    std::exclusive_scan(ends, ends + tree_count_, starts, 0);
    std::copy_n(starts, tree_count_, ends);
    for (int n = 0; n < count; ++n) {
      const int rank = get_rank(class_keys[n]);
      const Box box = get_box(rank);
      if (has_valid_area(box)) arrays.tree_boxes[ends[get_tree_index(rank)]++] = {box, rank};
    }
    BoxTree* next_node = arrays.tree_nodes;
    for (int n = 0; n < tree_count_; ++n) {
      trees_[n] = starts[n] < ends[n] ? next_node : nullptr;
      if (!trees_[n]) continue;
      next_node =
          BoxTree::build(next_node, arrays.tree_boxes + starts[n], arrays.tree_boxes + ends[n]);
    }
  }

  // Writes the ranks of the boxes that join `leader_rank` to `arrays.matches`, in ascending order,
  // and returns their count.
  int find_matches(int leader_rank) const {
    const MergeProblem& problem = boxes_.problem;
    const Box leader = get_box(leader_rank);
    if (!has_valid_area(leader)) return 0;
    const int excluded_tree = problem.weighted ? get_tree_index(leader_rank) : -1;
    int count = 0;
    for (int n = 0; n < tree_count_; ++n) {
      if (!trees_[n] || n == excluded_tree) continue;
      BoxTree::Query query{leader, problem.iou_threshold, arrays_.is_merged};
      if (problem.weighted) {
        trees_[n]->search(query, [&](int rank) { query.rank_limit = rank; });
        if (query.rank_limit < INT_MAX) arrays_.matches[count++] = query.rank_limit;
      } else {
        trees_[n]->search(query, [&](int rank) { arrays_.matches[count++] = rank; });
      }
    }
    std::sort(arrays_.matches, arrays_.matches + count);
    return count;
  }

 private:
  Box get_box(int rank) const { return boxes_.box(get_position(arrays_.keys[rank])); }
  int get_tree_index(int rank) const {
    return tree_count_ > 1 ? boxes_.member(get_position(arrays_.keys[rank])) : 0;
  }

  const MemberBoxes& boxes_;
  const Arrays& arrays_;
  const int tree_count_;
  BoxTree* trees_[kMaxMembers];  // Null where there is no box.
};

// Merges the `count` boxes of one class, and returns the end of the groups that it appends.
u64* merge_class(const MemberBoxes& boxes, const Arrays& arrays, const u64* class_keys, int count,
                 u64* groups) {
  const MergeProblem& problem = boxes.problem;
  const ClassIndex index(boxes, arrays, class_keys, count);
  for (int n = 0; n < count; ++n) {
    const int leader_rank = get_rank(class_keys[n]);
    if (arrays.is_merged[leader_rank]) continue;
    const u64 leader = arrays.keys[leader_rank];
    const auto mark_merged = [&](int rank) {
      arrays.is_merged[rank] = true;
      if (problem.leaders)
        problem.leaders[boxes.at(get_position(arrays.keys[rank]))] = get_position(leader);
    };
    Group group(boxes, leader);
    mark_merged(leader_rank);
    std::for_each_n(arrays.matches, index.find_matches(leader_rank), [&](int rank) {
      group.join(arrays.keys[rank]);
      mark_merged(rank);
    });
    arrays.merged_by_rank[leader_rank] = group.box();
    if (group.score() > get_score_threshold(problem)) {
      *groups++ = make_key(group.score(), leader_rank);
    }
  }
  return groups;
}

void merge(const MergeProblem& problem, int image, ScratchBuffers& buffers) {
  const MemberBoxes boxes{problem, image};
  const Arrays arrays = buffers.first.allocate<Arrays>(boxes.size());
  if (problem.leaders) std::fill_n(problem.leaders + boxes.at(0), boxes.size(), -1);

  int size = 0;
  for (int position = 0; position < boxes.size(); ++position) {
    if (const u64 key = boxes.key(position)) arrays.keys[size++] = key;
  }
  sort_by_upper_half(arrays.keys, size, arrays.scratch);
  for (int rank = 0; rank < size; ++rank) {
    arrays.by_class[rank] = u64(boxes.class_index(get_position(arrays.keys[rank]))) << 32 | rank;
  }
  sort_by_upper_half(arrays.by_class, size, arrays.scratch);

  std::fill_n(arrays.is_merged, size, false);
  u64* end = arrays.groups;
  for (int first = 0, n = 1; n <= size; ++n) {
    if (n == size || arrays.by_class[n] >> 32 != arrays.by_class[first] >> 32) {
      end = merge_class(boxes, arrays, arrays.by_class + first, n - first, end);
      first = n;
    }
  }

  const int rows = problem.max_detections;
  const int count = sort_largest(arrays.groups, int(end - arrays.groups), rows, arrays.scratch);
  for (int n = 0; n < count; ++n) {
    const int rank = get_position(arrays.groups[n]), position = get_position(arrays.keys[rank]);
    write_row(problem.out, i64(image) * rows + n, arrays.merged_by_rank[rank],
              get_score(arrays.groups[n]), boxes.class_index(position), position);
  }
  finalize_rows(problem.out, image, count, rows, 0);
}

}  // namespace

void run(const MergeProblem& problem, int threads) {
  for_each_image(problem.batch, threads,
                 [&](int image, ScratchBuffers& buffers) { merge(problem, image, buffers); });
}

}  // namespace prae::cpu
