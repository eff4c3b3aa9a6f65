#include "cpu/scan.h"
#include "cpu/top_k_heap.h"

namespace kgfast {
namespace {

struct TopKSelector {
  const ScoreScanner& scanner;
  Span rows;
  Matrix<Index> keys;

  void visit(Index row, ScoreBlock block) const {
    const TopKHeap heap(keys, row);
    const float initial_threshold =
        heap.threshold() == -INFINITY ? estimate_threshold(block) : -INFINITY;
    const auto threshold = [&] {
      return splat(max(initial_threshold, heap.threshold() - block.margin(heap.threshold())));
    };
    Floats low = threshold();
    for (Index i = 0; i < block.size; i += kLanes) {
      for_each_lane(compare_ge(block.scores(i), low), [&](int lane) {
        const Index id = block.first + i + lane;
        heap.push(scanner.compute_exact_score(row, id), id);
        low = threshold();
      });
    }
  }

  // Saves an empty heap most of its pushes: k groups of the block each have a score this high.
  float estimate_threshold(ScoreBlock block) const {
    constexpr Index kGroups = 64, kVectors = kGroups / kLanes;
    if (2 * keys.columns > kGroups || block.size < 2 * kGroups) return -INFINITY;
    Floats maxima[kVectors];
    std::fill_n(maxima, kVectors, splat(-FLT_MAX));
    for (Index i = 0; i + kGroups <= block.size; i += kGroups) {
      for (Index v = 0; v < kVectors; ++v) {
        const Floats scores = block.scores(i + v * kLanes);
        maxima[v] = scores > maxima[v] ? scores : maxima[v];
      }
    }
    float threshold = -FLT_MAX;
    for (Index group = 0; group < kGroups; ++group) {
      const float score = maxima[group / kLanes][group % kLanes];
      Ints counts{};
      for (const Floats& others : maxima) counts -= others >= score;
      threshold = max(threshold, sum_lanes(counts) >= keys.columns ? score : -FLT_MAX);
    }
    return threshold - 2 * block.margin(threshold);
  }

  void finish() const {
    for (Index row = rows.begin; row < rows.end; ++row) TopKHeap(keys, row).sort();
  }
};

}  // namespace

void top_k(Launch launch, Input query, Input candidates, bool manhattan, Filter filter,
           Matrix<Index> keys) {
  if (keys.columns == 0) return;
  const ScoreScanner scanner(launch, query, candidates, manhattan, filter);
  scanner.run([&](Span rows) {
    for (Index row = rows.begin; row < rows.end; ++row) TopKHeap(keys, row).clear();
    return TopKSelector{scanner, rows, keys};
  });
}

}  // namespace kgfast
