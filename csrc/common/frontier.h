// Selects a frontier's senders, and lists the next frontier. Each back end includes this once,
// after its own thread_group.h.
#pragma once

#include "common/messages.h"
#include "common/sort_key.h"

namespace kgfast {

void select_senders(Launch launch, Edges graph, Frontier frontier, Vector<const float> priorities,
                    Index max_nodes, Index max_edges, Matrix<std::int32_t> scratch,
                    Vector<bool> is_sender) {
  const Faults faults = launch.faults;
  const Index work = 16 * frontier.nodes.size / max<Index>(1, frontier.queries());
  for_each_row(launch, frontier.queries(), work, [=] KG_DEVICE(ThreadGroup group, Index query) {
    const Span span = frontier.get_span(faults, query);
    const Index size = span.end - span.begin;
    std::int32_t *keys = scratch[0] + span.begin, *degrees = scratch[1] + span.begin;
    group.for_each(size, [=](Index i) {
      const Index node = frontier.nodes[span.begin + i];
      const bool is_valid = faults.check_range(node, graph.nodes());
      const Span edges = is_valid ? graph.get_span(faults, node) : Span{0, 0};
      const Index degree = edges.end - edges.begin;
      const auto key = static_cast<std::int32_t>(sort_key(priorities[span.begin + i], 0) >> 32);
      keys[i] = 2 * degree > max_edges ? INT32_MIN : key;
      degrees[i] = static_cast<std::int32_t>(degree);
    });
    const auto fits_limits = [=](std::int32_t cut) {
      return group.sum<int>(size, [=](Index i) { return keys[i] > cut; }) <= max_nodes &&
             group.sum<unsigned>(size, [=](Index i) { return degrees[i] & -(keys[i] > cut); }) <=
                 max_edges;
    };
    // Bisects for the lowest cut such that the keys above it fit.
    Index low = INT32_MIN, high = fits_limits(INT32_MIN) ? INT32_MIN : INT32_MAX;
    while (low < high) {
      const Index middle = low + (high - low) / 2;
      if (fits_limits(static_cast<std::int32_t>(middle))) {
        high = middle;
      } else {
        low = middle + 1;
      }
    }
    group.for_each(size, [=](Index i) { is_sender[span.begin + i] = keys[i] > high; });
  });
}

void count_bits(Launch launch, Vector<const std::int32_t> words, Vector<Index> counts) {
  for_each_item(launch, words.size,
                [=] KG_DEVICE(Index i) { counts[i] = count_set_bits(words[i]); });
}

void list_nodes(Launch launch, RowIndex index, Frontier previous, Vector<Node> nodes,
                Vector<Index> previous_rows) {
  const Faults faults = launch.faults;
  const Index word_count = index.words.columns;
  for_each_item(launch, index.words.rows * word_count, [=] KG_DEVICE(Index i) {
    std::uint32_t word = index.words.data[i];
    if (word == 0) return;
    const Index first_node = 32 * (i % word_count);
    for (Index row = index.first_rows.data[i]; word != 0; word &= word - 1, ++row) {
      nodes[row] = static_cast<Node>(first_node + count_set_bits(~word & (word - 1)));
      previous_rows[row] = -1;
    }
  });
  const Index work = 4 * previous.nodes.size / max<Index>(1, previous.queries());
  for_each_row(launch, previous.queries(), work, [=] KG_DEVICE(ThreadGroup group, Index query) {
    const Span span = previous.get_span(faults, query);
    group.for_each(span.end - span.begin, [=](Index i) {
      const Index row = span.begin + i, node = previous.nodes[row];
      if (!faults.check_range(node, 32 * word_count)) return;
      const Index new_row = find_node_row(index, query, node);
      if (faults.check_range(new_row, nodes.size)) previous_rows[new_row] = row;
    });
  });
}

}  // namespace kgfast
