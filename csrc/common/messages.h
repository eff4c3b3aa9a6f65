// One sender's messages and their gradients, on either device.
//
// `Columns` is some adjacent columns of a row: vector registers on the CPU, and one thread's column
// on the GPU, where its updates are atomic.
#pragma once

#include "common/propagation_kernels.h"

namespace kgfast {

struct Sender {
  Index query, row, node;
};

KG_HOST_DEVICE inline int count_set_bits(std::uint32_t word) {
#ifdef __CUDA_ARCH__
  return __popc(word);
#else
  return __builtin_popcount(word);
#endif
}

KG_HOST_DEVICE inline std::uint32_t get_node_bit(Index node) { return 1u << (node & 31); }

// `node` must be within the bitmap.
KG_HOST_DEVICE inline Index find_node_row(const RowIndex& index, Index query, Index node) {
  const auto word = static_cast<std::uint32_t>(index.words[query][node >> 5]);
  return index.first_rows[query][node >> 5] + count_set_bits(word & (get_node_bit(node) - 1));
}

KG_HOST_DEVICE inline bool is_edge_hidden(const Traversal& traversal, Sender sender, Index relation,
                                          Index target) {
  const Index half = traversal.relation_count / 2;
  const Index inverse = relation < half ? relation + half : relation - half;
  for (Index i = 0; i < traversal.hidden.columns; i += 3) {
    const Index* triple = traversal.hidden[sender.query] + i;
    const bool is_forward = triple[0] == sender.node && triple[2] == target;
    const bool is_backward = triple[2] == sender.node && triple[0] == target;
    if (is_forward && (triple[1] < 0 || triple[1] == relation)) return true;
    if (is_backward && (triple[1] < 0 || triple[1] == inverse)) return true;
  }
  return false;
}

// Calls visit(edge, relation, target) for each of a sender's `edges` that is valid and not hidden.
template <class Visit>
KG_DEVICE KG_ALWAYS_INLINE void for_each_visible_edge(Faults faults, const Traversal& traversal,
                                                      Sender sender, Span edges, Visit visit) {
  bool has_hidden_edges = false;
  for (Index i = 0; i < traversal.hidden.columns; i += 3) {
    const Index* triple = traversal.hidden[sender.query] + i;
    has_hidden_edges |= triple[0] == sender.node || triple[2] == sender.node;
  }
  const Edges graph = traversal.graph;
  const Index relation_count = traversal.relation_count;
  for (Index edge = edges.begin; edge < edges.end; ++edge) {
    const Index relation = graph.relations[edge], target = graph.neighbours[edge];
    if (!faults.check_range(relation, relation_count)) return;
    if (!faults.check_range(target, graph.nodes())) return;
    if (has_hidden_edges && is_edge_hidden(traversal, sender, relation, target)) continue;
    visit(edge, relation, target);
  }
}

KG_HOST_DEVICE inline Input get_query_relations(Input relations, Index count, Index query) {
  return relations.slice(relations.rows == count ? 0 : query * count, count);
}

template <Reduction kReduction, class Columns>
KG_DEVICE void send_messages(Faults faults, const Traversal& traversal, RowIndex index,
                             MessageFactors factors, Input maxima, Output out, Sender sender,
                             Span edges, Columns columns) {
  const Input relations =
      get_query_relations(factors.relations, traversal.relation_count, sender.query);
  const Edges graph = traversal.graph;
  const auto x = columns.load(factors.x[sender.row]);
  const auto send = [&](Index edge, Index relation, Index target) {
    const Index row = find_node_row(index, sender.query, target);
    if (!faults.check_range(row, out.rows)) return;
    const auto message = x * columns.load(relations[relation]) * columns.splat(graph.weight(edge));
    if (kReduction == kSum) columns.add(out[row], message);
    if (kReduction == kMax) columns.maximize(out[row], message);
    if (kReduction == kCountTies)
      columns.add(out[row], columns.where_equal(message, maxima[row], columns.splat(1)));
  };
  for_each_visible_edge(faults, traversal, sender, edges, send);
}

// A run of edges with one relation is summed first, and multiplied once. `has_gradient`, if it is
// not null, marks the rows of `d_out` that are not zero.
template <class Columns>
KG_DEVICE void send_gradients(Faults faults, const Traversal& traversal, RowIndex index,
                              MessageFactors factors, Input maxima, Input d_out,
                              const bool* has_gradient, MessageGradients gradients, Sender sender,
                              Span edges, Columns columns) {
  const Index relation_count = traversal.relation_count;
  const Input relations = get_query_relations(factors.relations, relation_count, sender.query);
  const Output d_relations =
      gradients.relations.slice(sender.query * relation_count, relation_count);
  const Edges graph = traversal.graph;
  const auto x = columns.load(factors.x[sender.row]);
  auto d_x = columns.splat(0), run_sum = columns.splat(0);
  Index run_relation = -1;
  const auto finish_run = [&] {
    if (run_relation < 0) return;
    d_x = d_x + run_sum * columns.load(relations[run_relation]);
    columns.add(d_relations[run_relation], run_sum * x);
    run_sum = columns.splat(0);
  };
  const auto receive = [&](Index edge, Index relation, Index target) {
    const Index row = find_node_row(index, sender.query, target);
    if (!faults.check_range(row, d_out.rows)) return;
    if (has_gradient && !has_gradient[row]) return;
    if (relation != run_relation) finish_run(), run_relation = relation;
    auto upstream = columns.load(d_out[row]);
    const auto weight = columns.splat(graph.weight(edge));
    if (maxima || gradients.weights) {
      const auto product = x * columns.load(relations[relation]);
      if (maxima) upstream = columns.where_equal(product * weight, maxima[row], upstream);
      if (gradients.weights) columns.add_total(&gradients.weights[edge], product * upstream);
    }
    run_sum = run_sum + upstream * weight;
  };
  for_each_visible_edge(faults, traversal, sender, edges, receive);
  finish_run();
  columns.add(gradients.x[sender.row], d_x);
}

}  // namespace kgfast
