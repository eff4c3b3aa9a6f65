// Prepares one query's products for ranking.
#pragma once

#include <cfloat>
#include <cmath>

#include "cuda/packs.h"

namespace kgfast {

// For the candidates in `chunk`: adds the bias to their `scores`, and puts NaN in place of each one
// that is filtered out. `chunk.begin` is a multiple of kPack. Ends in a barrier.
KG_DEVICE inline void apply_filter(ThreadGroup group, Faults faults, Filter filter, Index query,
                                   float* scores, Index candidate_count, Span chunk) {
  for_each_pack(group, chunk, [=](Index first) {
    Pack<float> pack = load_biased(scores, filter.bias, first, chunk.end, 0);
    bool is_finite = true;
    for (const float score : pack.at) is_finite &= fabsf(score) <= FLT_MAX;
    if (!is_finite) faults.record(Faults::kNotFinite);
    if (filter.allowed) {
      const Pack<float> allowed = load_pack(filter.allowed.data, first, chunk.end, 0);
      for (int i = 0; i < kPack; ++i) pack.at[i] = allowed.at[i] != 0 ? pack.at[i] : NAN;
    }
    if (filter.bias || filter.allowed) store_pack(scores, first, chunk.end, pack);
  });
  group.sync();
  if (!filter.known.offsets) return;
  const Span span = faults.span(filter.known.offsets, query, filter.known.ids.size);
  group.for_each(span.end - span.begin, [=](Index i) {
    const Index id = filter.known.ids[span.begin + i];
    if (faults.check_range(id, candidate_count) && chunk.begin <= id && id < chunk.end) {
      scores[id] = NAN;
    }
  });
  group.sync();
}

}  // namespace kgfast
