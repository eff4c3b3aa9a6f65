#include "cuda/filter.h"

namespace kgfast {

void rank_scores(Launch launch, Output scores, Index first_query, Filter filter, Ragged targets,
                 Vector<double> ranks) {
  const Faults faults = launch.faults;
  const Index candidates = scores.columns;
  for_each_row(launch, scores.rows, candidates, [=] KG_DEVICE(ThreadGroup group, Index row) {
    float* values = scores[row];
    const Span span = faults.span(targets.offsets, first_query + row, targets.ids.size);
    // The filter usually covers the targets too, so their scores are saved in `ranks`.
    group.for_each(span.end - span.begin, [=](Index i) {
      const Index id = targets.ids[span.begin + i];
      if (!faults.check_range(id, candidates)) {
        ranks[span.begin + i] = 0;
        return;
      }
      ranks[span.begin + i] = filter.bias ? values[id] + filter.bias[id] : values[id];
    });
    group.sync();
    apply_filter(group, faults, filter, first_query + row, values, candidates, {0, candidates});
  });
  // A hub's query has hundreds of targets, so several blocks share each row.
  constexpr Index kBlocksPerRow = 8;
  for_each_row(
      launch, scores.rows * kBlocksPerRow, candidates,
      [=] KG_DEVICE(ThreadGroup group, Index item) {
        const Index row = item / kBlocksPerRow;
        const float* values = scores[row];
        const Span span = faults.span(targets.offsets, first_query + row, targets.ids.size);
        for (Index t = span.begin + item % kBlocksPerRow; t < span.end; t += kBlocksPerRow) {
          const Index id = targets.ids[t];
          const auto score = static_cast<float>(ranks[t]);
          Index thread_count = 0;
          for_each_pack(group, {0, candidates}, [&](Index first) {
            int pack_count = 0;
            for (const float other_score : load_pack(values, first, candidates, NAN).at) {
              pack_count += (other_score > score) + (other_score >= score);
            }
            thread_count += pack_count;
          });
          const bool includes_target = id >= 0 && id < candidates && values[id] == score;
          const Index half_count = group.reduce_sum(thread_count) - includes_target;
          if (group.is_leader()) ranks[t] = 1 + 0.5 * static_cast<double>(half_count);
        }
      });
}

}  // namespace kgfast
