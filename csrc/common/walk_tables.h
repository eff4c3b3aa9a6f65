// Builds WalkTables, in memory linear in the edges. Included like layers.h.
#pragma once

#include "common/walk.h"

namespace kgfast {

void fill_aliases(Launch launch, Edges edges, Vector<Index> aliases) {
  const Faults faults = launch.faults;
  for_each_item(launch, edges.nodes(), [=] KG_DEVICE(Index node) {
    const Span span = edges.get_span(faults, node);
    for (Index begin = span.begin, end; begin < span.end; begin = end) {
      end = edges.relations ? begin + 1 : span.end;
      while (end < span.end && edges.relations[end] == edges.relations[begin]) ++end;
      build_aliases(faults, edges.weights.data + begin, end - begin, aliases.data + begin);
    }
  });
}

// A node's `weight_totals` are its total weight, and that total over its heaviest neighbour's
// weight.
void fill_bias_tables(Launch launch, Edges edges, Vector<std::int16_t> bloom_words,
                      Matrix<double> weight_totals) {
  const Faults faults = launch.faults;
  for_each_item(launch, edges.nodes(), [=] KG_DEVICE(Index node) {
    const Span span = edges.get_span(faults, node);
    double total = 0, max_weight = 0, neighbour_weight = 0;
    for (Index edge = span.begin; edge < span.end; ++edge) {
      const Node neighbour = edges.neighbours[edge];
      const Node previous = edge > span.begin ? edges.neighbours[edge - 1] : -1;
      if (!faults.check_range(neighbour, edges.nodes())) return;
      if (neighbour < previous) return faults.record(Faults::kUnsorted, node);
      const BloomProbe probe(span, neighbour);
      bloom_words[probe.index] |= probe.bits;
      neighbour_weight =
          (neighbour == previous ? neighbour_weight : 0) + flush_subnormal(edges.weight(edge));
      max_weight = max(max_weight, neighbour_weight);
      total += flush_subnormal(edges.weight(edge));
    }
    if (!weight_totals) return;
    weight_totals[node][0] = total;
    weight_totals[node][1] = max_weight > 0 ? total / max_weight : 1;
  });
}

}  // namespace kgfast
