#include "cpu/scan.h"

namespace kgfast {
namespace {

// Counts, for each target, the candidates that score higher and half of those that tie with it.
class RankCounter {
 public:
  RankCounter(const ScoreScanner& scanner, Faults faults, Span rows, Ragged targets,
              Index candidates, Vector<double> ranks)
      : scanner_(scanner), first_row_(rows.begin), ranks_(ranks) {
    for (Index row = rows.begin; row < rows.end; ++row) {
      starts_.push_back(targets_.size());
      const Span span = faults.span(targets.offsets, row, targets.ids.size);
      for (Index i = span.begin; i < span.end; ++i) {
        const Index id = targets.ids[i];
        if (faults.check_range(id, candidates))
          targets_.push_back({i, id, scanner.compute_exact_score(row, id), 1});
      }
    }
    starts_.push_back(targets_.size());
  }

  void visit(Index row, ScoreBlock block) {
    for (Index t = starts_[row - first_row_]; t < starts_[row - first_row_ + 1]; ++t) {
      Target& target = targets_[t];
      const Floats low = splat(target.score - block.margin(target.score));
      const Floats high = splat(target.score + block.margin(target.score));
      Ints above{}, at_least_low{};
      for (Index i = 0; i < block.size; i += kLanes) {
        above -= block.scores(i) > high;
        at_least_low -= block.scores(i) >= low;
      }
      target.rank += sum_lanes(above);
      const Index ambiguous_count = sum_lanes(at_least_low - above),
                  target_column = target.id - block.first;
      if (ambiguous_count == 0) continue;
      if (block.error == 0 && 0 <= target_column &&
          target_column < block.size) {  // exact ties, common with path scores
        target.rank += 0.5 * (ambiguous_count - !std::isnan(block.products[target_column] +
                                                            block.offsets[target_column]));
        continue;
      }
      for (Index i = 0; i < block.size; i += kLanes) {
        for_each_lane(compare_ge(block.scores(i), low) & compare_ge(high, block.scores(i)),
                      [&](int lane) {
                        const Index id = block.first + i + lane;
                        if (id == target.id) return;
                        const float score = scanner_.compute_exact_score(row, id);
                        target.rank += score > target.score ? 1 : score == target.score ? 0.5 : 0;
                      });
      }
    }
  }

  void finish() const {
    for (const Target& target : targets_) ranks_[target.position] = target.rank;
  }

 private:
  struct Target {
    Index position, id;
    float score;
    double rank;
  };

  const ScoreScanner& scanner_;
  Index first_row_;
  Vector<double> ranks_;
  std::vector<Index> starts_;
  std::vector<Target> targets_;
};

}  // namespace

void filtered_rank(Launch launch, Input query, Input candidates, bool manhattan, Filter filter,
                   Ragged targets, Vector<double> ranks) {
  const ScoreScanner scanner(launch, query, candidates, manhattan, filter);
  scanner.run([&](Span rows) {
    return RankCounter(scanner, launch.faults, rows, targets, scanner.candidates(), ranks);
  });
}

}  // namespace kgfast
