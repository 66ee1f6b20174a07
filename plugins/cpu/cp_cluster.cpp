// CP-Cluster for one image at a time: the steps between the vector loops.

#include <algorithm>
#include <array>
#include <climits>

#include "core/selection.h"
#include "cpu/batch.h"
#include "cpu/dispatch.h"
#include "cpu/rows.h"
#include "cpu/run.h"
#include "cpu/sort.h"

namespace prae::cpu {
namespace {

// A byte with a zero between each two bits, for a Z-order curve.
constexpr auto kSpreadBits = [] {
  std::array<unsigned short, 256> table{};
  for (int value = 0; value < 256; ++value) {
    for (int bit = 0; bit < 8; ++bit) table[value] |= (value >> bit & 1) << 2 * bit;
  }
  return table;
}();

// Assigns close codes to boxes that may overlap: by group, then size, then location. Only speed
// depends on it.
class LocalityEncoder {
 public:
  template <class AnyBox>
  LocalityEncoder(const AnyBox* boxes, int count) : bits_(count > 8192   ? 8
                                                          : count > 2048 ? 6
                                                                         : 4) {
    float right = -kMaxFloat, bottom = -kMaxFloat;
    // A sample is sufficient: locations outside its range wrap around.
    for (int n = 0; n < count; n += count / 64 + 1) {
      const Box hull = get_hull(boxes[n]);
      const float x = hull.x1 + hull.x2, y = hull.y1 + hull.y2;
      left_ = minimum(x, left_), top_ = minimum(y, top_);
      right = maximum(x, right), bottom = maximum(y, bottom);
    }
    scale_ = float((1 << bits_) - 1) / maximum(right - left_, bottom - top_);
  }

  u32 code(const Box& box, int group) const {
    const u32 size = bit_cast<u32>(box.area()) >> 25 & 3;  // A step for each factor of 16.
    const u32 location =
        kSpreadBits[cell(box.x1 + box.x2 - left_)] << 1 | kSpreadBits[cell(box.y1 + box.y2 - top_)];
    return (u32(group) << 2 | size) << 2 * bits_ | location;
  }

 private:
  // Adding 2²³ leaves the integer part in the low bits, whatever the offset is.
  int cell(float offset) const {
    return bit_cast<u32>(offset * scale_ + 0x1p23f) & ((1 << bits_) - 1);
  }

  int bits_;
  float left_ = kMaxFloat, top_ = kMaxFloat, scale_;
};

// A candidate's *rank* is its index in the selection order, and its *slot* its index in
// `candidates`.
template <class Geometry>
struct Arrays {
  Candidates<Geometry> candidates;
  typename Geometry::Box* boxes_by_rank;
  int* slots_by_rank;
  u64* order;

  Arrays(Arena& arena, const ClusterProblem& problem, int count)
      : candidates(arena, problem, count),
        boxes_by_rank(arena.allocate<typename Geometry::Box>(count)),
        slots_by_rank(arena.allocate<int>(count)),
        order(arena.allocate<u64>(count)) {}
};

template <class T, class Geometry>
typename Geometry::Box load_box(const Head& head, int image, const Selection<Geometry>& selection,
                                u64 key) {
  const int anchor = get_anchor_index(head, key);
  if constexpr (!Geometry::kIsOriented) {
    if (head.per_class_boxes)
      return find_anchor<T>(head, image, anchor).box_of_class(get_class(head, key));
  }
  return selection.anchor_boxes.get(anchor);
}

template <class T, class Geometry>
void sort_by_locality(const ClusterProblem& problem, int image, Selection<Geometry>& selection,
                      const Arrays<Geometry>& arrays) {
  const Head& head = problem.head;
  const Candidates<Geometry> candidates = arrays.candidates;
  const int count = candidates.size;
  for (int rank = 0; rank < count; ++rank) {
    const u64 key = selection.keys[rank];
    arrays.boxes_by_rank[rank] = load_box<T>(head, image, selection, key);
    if (is_label_too_wide(head, key)) selection.faults |= kFaultLabelTooWide;
  }

  const LocalityEncoder encoder(arrays.boxes_by_rank, count);
  for (int rank = 0; rank < count; ++rank) {
    const int group = get_group(problem, selection.keys[rank]);
    arrays.order[rank] =
        u64(encoder.code(get_hull(arrays.boxes_by_rank[rank]), group)) << 32 | rank;
  }
  sort_by_upper_half(arrays.order, count, selection.scratch_keys);

  // The last block is filled with copies of the last box, which leave its hull as it is.
  const int slots = ceil_div(count, kPadding) * kPadding;
  for (int slot = 0; slot < slots; ++slot) {
    const int rank = int(u32(arrays.order[std::min(slot, count - 1)]));
    const auto box = arrays.boxes_by_rank[rank];
    candidates.boxes.set(slot, box);
    candidates.initial_scores[slot] = get_score(selection.keys[rank]);
    candidates.groups[slot] = get_group(problem, selection.keys[rank]);
    candidates.precedences[slot] = count - rank;
    arrays.slots_by_rank[rank] = std::min(slot, count - 1);
  }
  std::copy_n(candidates.initial_scores, slots, candidates.scores);
  std::fill_n(candidates.rows, slots, -1);
}

// Step 4. Leaves keys of final score and rank in `order`, and returns their number.
template <class Geometry>
int choose_detections(const ClusterProblem& problem, const Selection<Geometry>& selection,
                      const Arrays<Geometry>& arrays) {
  const Candidates<Geometry>& candidates = arrays.candidates;
  const Thresholds thresholds = get_thresholds(problem);
  int count = 0;
  for (int rank = 0; rank < candidates.size; ++rank) {
    const float score =
        cap_score(problem, candidates.scores[arrays.slots_by_rank[rank]], selection.keys[rank]);
    arrays.order[count] = make_key(score, rank);
    count += is_reported(problem, thresholds, score, selection.keys[rank]);
  }
  count = sort_largest(arrays.order, count, problem.max_detections, selection.scratch_keys);
  for (int row = 0; row < count; ++row) {
    candidates.rows[arrays.slots_by_rank[get_position(arrays.order[row])]] = row;
    candidates.votes[row] = {}, candidates.supports[row] = {};
  }
  return count;
}

template <class T, class Geometry>
void cluster(const ClusterProblem& problem, int image, ScratchBuffers& buffers) {
  const Head& head = problem.head;
  const PaddedDetections& out = problem.out;
  const GeometryLoops<Geometry>& vector_loops = loops();
  auto selection = buffers.first.allocate<Selection<Geometry>>(problem);
  vector_loops.select(problem, image, selection);
  selection.size =
      sort_largest(selection.keys, selection.size, problem.max_candidates, selection.scratch_keys);

  auto arrays = buffers.second.allocate<Arrays<Geometry>>(problem, selection.size);
  sort_by_locality<T>(problem, image, selection, arrays);
  vector_loops.propagate(problem, arrays.candidates);
  const int count = choose_detections(problem, selection, arrays);
  vector_loops.vote(problem, arrays.candidates);

  for (int n = 0; n < count; ++n) {
    const int rank = get_position(arrays.order[n]),
              anchor = get_anchor_index(head, selection.keys[rank]);
    const i64 row = i64(image) * problem.max_detections + n;
    const auto box = arrays.candidates.votes[n].result(arrays.boxes_by_rank[rank]);
    write_row(out, row, get_hull(box), get_score(arrays.order[n]),
              get_class(head, selection.keys[rank]), anchor);
    if (!problem.extras_width) continue;
    float* const extras = out.extras + row * problem.extras_width;
    write_box_extras(extras, box);
    const Anchor<T> source = find_anchor<T>(head, image, anchor);
    for (int channel = 0; channel < head.num_extras; ++channel)
      extras[channel] = source.extra(channel);
    if (problem.describes_clusters) {
      arrays.candidates.supports[n].write(extras + Geometry::kBoxExtras + head.num_extras,
                                          get_score(selection.keys[rank]));
    }
  }
  finalize_rows(out, image, count, problem.max_detections, problem.extras_width);
  out.candidates[image] = int(std::min<i64>(selection.total, INT_MAX));
  if (out.faults) out.faults[image] = selection.faults;
}

}  // namespace

void run(const ClusterProblem& problem, int threads) {
  const Head& head = problem.head;
  const auto cluster_image = head.is_oriented()
                                 ? (head.half ? cluster<Half, Oriented> : cluster<float, Oriented>)
                                 : (head.half ? cluster<Half, Upright> : cluster<float, Upright>);
  for_each_image(problem.batch, threads, [&](int image, ScratchBuffers& buffers) {
    cluster_image(problem, image, buffers);
  });
}

}  // namespace prae::cpu
