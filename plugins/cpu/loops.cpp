// The vector loops, compiled once for each instruction set as PRAE_LOOPS.
//
// Nothing here may instantiate a standard template: the linker would keep one copy of it, perhaps
// one that the processor cannot run.

#include "cpu/links.h"
#include "cpu/select.h"

namespace prae::cpu {
namespace {

using RankedScores = RankedScore<Floats, Ints>;

// A copy of the loop for each pick, from which the others are compiled out.
template <SuppressorRule kRule, class Geometry>
void update_block(IterationParameters parameters, const Links& links, int offset,
                  const Candidates<Geometry>& candidates) {
  parameters.suppressor_rule = kRule;
  const RankedScores self{load(candidates.scores + offset), load(candidates.precedences + offset)};
  const auto get_suppressor = [&](int n) {
    return load(candidates.suppressors + i64(n) * candidates.capacity + offset);
  };
  MessageAccumulator<Floats, Ints> messages;
  for (int n = 0; n < links.size; ++n) {
    const int other = links.boxes[n];
    const RankedScores neighbor{splat<Floats>(candidates.scores[other]),
                                splat<Ints>(candidates.precedences[other])};
    messages.accumulate(parameters, self, neighbor, load(links.ious + i64(n) * kLanes),
                        get_suppressor);
  }
  store(candidates.next_scores + offset, messages.get_updated_score(parameters, self.score));
  store(candidates.suppressors + i64(parameters.iteration) * candidates.capacity + offset,
        messages.suppressor.precedence);
}

// Step 2: Algorithm 1.
template <class Geometry>
void propagate(const ClusterProblem& problem, Candidates<Geometry>& candidates) {
  const Linker<Geometry> linker(problem, candidates);
  linker.compute_hulls();
  for (int iteration = 0; iteration < problem.iterations; ++iteration) {
    const IterationParameters parameters(problem, get_thresholds(problem).iou, iteration);
    const auto update = parameters.suppressor_rule == SuppressorRule::kEarliest
                            ? update_block<SuppressorRule::kEarliest, Geometry>
                        : parameters.suppressor_rule == SuppressorRule::kNearest
                            ? update_block<SuppressorRule::kNearest, Geometry>
                            : update_block<SuppressorRule::kByImpact, Geometry>;
    for (int block = 0; block < linker.blocks(); ++block) {
      update(parameters, linker.get_links(block), block * kLanes, candidates);
    }
    float* const updated_scores = candidates.next_scores;
    candidates.next_scores = candidates.scores;
    candidates.scores = updated_scores;
  }
}

// Calls `visit(own, other)` for each box that has a row, with each later one above `min_iou`.
template <class Geometry, class Visit>
void for_each_voter(const Linker<Geometry>& linker, const Candidates<Geometry> candidates,
                    float min_iou, const Visit& visit) {
  const Floats threshold = splat<Floats>(min_iou);
  for (int block = 0; block < linker.blocks(); ++block) {
    const int offset = block * kLanes;
    const auto reported = load(candidates.rows + offset) >= 0;
    if (!mask_where(reported)) continue;
    const Ints precedences = reported ? load(candidates.precedences + offset) : Ints{};
    const Links links = linker.get_links(block);
    // Votes are listed and then counted, so that neither loop has a branch to mispredict.
    constexpr int kLinkBatchSize = 128;
    int votes[kLinkBatchSize * kLanes];
    for (int first = 0; first < links.size; first += kLinkBatchSize) {
      int count = 0;
      for (int n = first; n < minimum(first + kLinkBatchSize, links.size); ++n) {
        const auto later = precedences > candidates.precedences[links.boxes[n]];
        const u32 lanes =
            mask_greater(later ? load(links.ious + i64(n) * kLanes) : Floats{}, threshold);
        count += append(votes + count, links.boxes[n] * kLanes, lanes);
      }
      for (int n = 0; n < count; ++n)
        visit(offset + u32(votes[n]) % kLanes, u32(votes[n]) / kLanes);
    }
  }
}

// Step 3, and each detection's `Support`.
template <class Geometry>
void vote(const ClusterProblem& problem, Candidates<Geometry>& source) {
  const Linker<Geometry> linker(problem, source);
  const Candidates<Geometry> candidates = source;
  if (problem.vote_threshold < 1) {
    for_each_voter(linker, candidates, problem.vote_threshold, [&](int own, int voter) {
      candidates.votes[candidates.rows[own]].add(
          candidates.boxes.get(own), candidates.initial_scores[own], candidates.boxes.get(voter),
          candidates.initial_scores[voter]);
    });
  }
  if (problem.describes_clusters) {
    for_each_voter(linker, candidates, kSupportIou, [&](int own, int other) {
      candidates.supports[candidates.rows[own]].add(
          candidates.initial_scores[own], candidates.initial_scores[other],
          iou(candidates.boxes.get(own), candidates.boxes.get(other)));
    });
  }
}

}  // namespace

#define PRAE_QUOTE(name) #name
#define PRAE_NAME(name) PRAE_QUOTE(name)
namespace PRAE_LOOPS {
extern const Loops kLoops{
    {select, propagate, vote}, {select, propagate, vote}, PRAE_NAME(PRAE_LOOPS)};
}

}  // namespace prae::cpu
