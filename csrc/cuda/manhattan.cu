#include <cmath>

#include "cuda/thread_group.h"

namespace kgfast {

// A thread takes one candidate and kQueries queries. Candidates come transposed, so that the
// threads of a warp make coalesced reads.
void manhattan_scores(Launch launch, Input query, Input transposed_candidates, Output scores) {
  constexpr Index kQueries = 16;
  const Index count = transposed_candidates.columns;
  for_each_item(launch, ceil_div(query.rows, kQueries) * count, [=] KG_DEVICE(Index item) {
    const Index id = item % count, first = item / count * kQueries;
    float sums[kQueries] = {};
    for (Index k = 0; k < query.columns; ++k) {
      const float value = transposed_candidates[k][id];
      for (Index i = 0; i < kQueries; ++i) {
        sums[i] -= fabsf(query[min(first + i, query.rows - 1)][k] - value);
      }
    }
    for (Index i = 0; i < kQueries; ++i) {
      if (first + i < query.rows) scores[first + i][id] = sums[i];
    }
  });
}

}  // namespace kgfast
