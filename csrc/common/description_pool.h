// A description's vector: the weighted mean of its words' vectors. Included like layers.h.
#pragma once

#include <cmath>

#include "common/graph_kernels.h"

namespace kgfast {

// One entity's words, weighted for one relation. It is empty if an id is invalid.
class WordBag {
 public:
  KG_DEVICE WordBag(Faults faults, Pooling pooling, Index row)
      : faults_(faults), pooling_(pooling) {
    const Index entity = pooling.entities[row];
    relation = pooling.importance ? pooling.relations[row] : 0;
    const bool is_valid =
        faults.check_range(entity, pooling.words.nodes()) &&
        (!pooling.importance || faults.check_range(relation, pooling.importance.rows));
    entries = is_valid ? pooling.words.get_span(faults, entity) : Span{0, 0};
  }

  // The word of an entry, or -1.
  KG_DEVICE Index word(Index entry) const {
    const Index id = pooling_.words.neighbours[entry];
    return faults_.check_range(id, pooling_.vectors.rows) ? id : -1;
  }

  // Fetching a row that another thread writes would take it from that thread's cache.
  template <class T>
  KG_DEVICE void prefetch_rows(Matrix<T> table, IdPartition partition = {}) const {
    for (Index entry = entries.begin; entry < min(entries.end, entries.begin + 16); ++entry) {
      const Index id = pooling_.words.neighbours[entry];
      if (partition.owns(id)) prefetch(table[id], min<Index>(table.columns + 15, 128));
    }
  }

  // The logarithm of I(r, w).
  KG_DEVICE float importance(ThreadGroup group, Index word) const {
    if (!pooling_.importance) return 0;
    const float *relation_row = pooling_.importance[relation], *vector = pooling_.vectors[word];
    if (!pooling_.is_factored) return relation_row[word];
    return group.sum<float>(pooling_.vectors.columns,
                            [=](Index i) { return relation_row[i] * vector[i]; });
  }

  // An entry's fraction of the mean, and the gradient of its importance.
  struct EntryGradient {
    float fraction, importance;
  };
  KG_DEVICE EntryGradient entry_gradient(ThreadGroup group, Index entry, float log_total,
                                         const float* mean, const float* d_mean) const {
    const float* vector = pooling_.vectors[word(entry)];
    const float fraction =
        pooling_.words.weight(entry) * expf(importance(group, word(entry)) - log_total);
    if (!pooling_.importance) return {fraction, 0};
    const auto term = [=](Index i) { return d_mean[i] * (vector[i] - mean[i]); };
    return {fraction, fraction * group.sum<float>(pooling_.vectors.columns, term)};
  }

  Span entries;
  Index relation;

 private:
  Faults faults_;
  Pooling pooling_;
};

// The sums are rescaled whenever the maximum importance rises, so no exponential overflows.
void description_pool(Launch launch, Pooling pooling, Output out, Vector<float> log_totals) {
  const Faults faults = launch.faults;
  for_each_row(launch, out.rows, 16 * out.columns, [=] KG_DEVICE(ThreadGroup group, Index row) {
    const WordBag bag(faults, pooling, row);
    float *mean = out[row], max_importance = -INFINITY, total = 0;
    group.for_each(out.columns, [=](Index i) { mean[i] = 0; });
    if (row + 1 < out.rows) WordBag(faults, pooling, row + 1).prefetch_rows(pooling.vectors);
    for (Index entry = bag.entries.begin; entry < bag.entries.end; ++entry) {
      const Index word = bag.word(entry);
      const float count = pooling.words.weight(entry);
      if (word < 0 || !faults.check_weight(count) || count == 0) continue;
      const float importance = bag.importance(group, word), *vector = pooling.vectors[word];
      const float rescale = importance > max_importance ? expf(max_importance - importance) : 1;
      const float weight =
          importance >= max_importance ? count : count * expf(importance - max_importance);
      max_importance = max(max_importance, importance);
      total = total * rescale + weight;
      group.for_each(out.columns,
                     [=](Index i) { mean[i] = mean[i] * rescale + weight * vector[i]; });
    }
    if (total != 0) group.for_each(out.columns, [=](Index i) { mean[i] /= total; });
    if (group.is_leader()) log_totals[row] = total != 0 ? max_importance + logf(total) : INFINITY;
  });
}

void description_pool_backward(Launch launch, Pooling pooling, Input out,
                               Vector<const float> log_totals, Input d_out, Output d_vectors,
                               Output d_importance) {
  const Faults faults = launch.faults;
  const Index width = out.columns;
  for_each_partitioned_row(
      launch, out.rows, 16 * width,
      [=] KG_DEVICE(ThreadGroup group, IdPartition partition, Index row) {
        const WordBag bag(faults, pooling, row);
        if (group.is_all_zero(d_out[row], width)) return;  // as most are, under a margin
        if (pooling.importance) bag.prefetch_rows(pooling.vectors);
        bag.prefetch_rows(d_vectors, partition);
        const bool updates_importance =
            pooling.importance && pooling.is_factored && partition.owns(bag.relation);
        for (Index entry = bag.entries.begin; entry < bag.entries.end; ++entry) {
          const Index word = bag.word(entry);
          if (word < 0 || pooling.words.weight(entry) == 0 ||
              !(updates_importance || partition.owns(word)))
            continue;
          const WordBag::EntryGradient entry_gradient =
              bag.entry_gradient(group, entry, log_totals[row], out[row], d_out[row]);
          const float *vector = pooling.vectors[word], *d_mean = d_out[row];
          if (updates_importance) {
            float* to = d_importance[bag.relation];
            group.for_each(
                width, [=](Index i) { group.add(to + i, entry_gradient.importance * vector[i]); });
          }
          if (!partition.owns(word)) continue;
          const bool has_factors = pooling.importance && pooling.is_factored;
          const float* relation_row = has_factors ? pooling.importance[bag.relation] : d_mean;
          const float relation_scale = has_factors ? entry_gradient.importance : 0;
          float* to = d_vectors[word];
          group.for_each(width, [=](Index i) {
            group.add(to + i,
                      entry_gradient.fraction * d_mean[i] + relation_scale * relation_row[i]);
          });
          if (pooling.importance && !has_factors && group.is_leader()) {
            group.add(d_importance[bag.relation] + word, entry_gradient.importance);
          }
        }
      });
}

}  // namespace kgfast
