// A thread takes one column of a range of the senders' edges, so a hub spans many threads.
#include "common/messages.h"
#include "cuda/edges.h"

namespace kgfast {

struct OneColumn {
  Index column;

  KG_DEVICE float splat(float x) const { return x; }
  KG_DEVICE float load(const float* row) const { return row[column]; }
  KG_DEVICE void add(float* row, float x) const { add_total(row + column, x); }
  KG_DEVICE void maximize(float* row, float x) const { atomic_max(row + column, x); }
  KG_DEVICE float where_equal(float x, const float* row, float result) const {
    return x == row[column] ? result : 0.0f;
  }
  KG_DEVICE void add_total(float* to, float x) const {
    if (x != 0) atomic_add(to, x);
  }
};

// Calls visit(sender, edges, columns) for one column of one range of edges.
template <class Visit>
struct EdgeRangeVisitor {
  Faults faults;
  Traversal traversal;
  Index width, length;
  Visit visit;

  KG_DEVICE void operator()(Index item) const {
    const Index first = item / width * length;
    const Span range{first, min(traversal.edge_count, first + length)};
    for_each_row_segment(traversal.edge_offsets, range, [&](Index row, Span segment) {
      const Index node = traversal.senders.nodes[row];
      if (!faults.check_range(node, traversal.graph.nodes())) return;
      const Span all = traversal.graph.get_span(faults, node);
      const Index shift = all.begin - traversal.edge_offsets[row];
      const Span edges{max(all.begin, segment.begin + shift), min(all.end, segment.end + shift)};
      visit(Sender{find_row(traversal.senders.offsets, row), row, node}, edges,
            OneColumn{item % width});
    });
  }
};

template <class Visit>
void for_each_edge_range(Launch launch, Traversal traversal, Index width, Visit visit) {
  // A small job still needs many threads.
  const Index length = traversal.edge_count * width < (1 << 23) ? 8 : 32;
  for_each_item(launch, ceil_div(traversal.edge_count, length) * width,
                EdgeRangeVisitor<Visit>{launch.faults, traversal, width, length, visit});
}

void mark_receivers(Launch launch, Traversal traversal, Frontier frontier,
                    Matrix<std::int32_t> words) {
  const Faults faults = launch.faults;
  check_offsets(launch, frontier.offsets, frontier.nodes.size);
  check_offsets(launch, traversal.senders.offsets, traversal.senders.nodes.size);
  for_each_item(launch, frontier.nodes.size, [=] KG_DEVICE(Index row) {
    const Index node = frontier.nodes[row];
    if (!faults.check_range(node, traversal.graph.nodes())) return;
    atomic_or(words[find_row(frontier.offsets, row)] + (node >> 5), get_node_bit(node));
  });
  for_each_edge_range(launch, traversal, 1, [=] KG_DEVICE(Sender sender, Span edges, OneColumn) {
    for_each_visible_edge(faults, traversal, sender, edges, [&](Index, Index, Index target) {
      atomic_or(words[sender.query] + (target >> 5), get_node_bit(target));
    });
  });
}

template <Reduction kReduction>
void reduce_messages(Launch launch, Traversal traversal, RowIndex index, MessageFactors factors,
                     Input maxima, Output out) {
  const Faults faults = launch.faults;
  for_each_edge_range(launch, traversal, out.columns,
                      [=] KG_DEVICE(Sender sender, Span edges, OneColumn column) {
                        send_messages<kReduction>(faults, traversal, index, factors, maxima, out,
                                                  sender, edges, column);
                      });
}

void propagate(Launch launch, Traversal traversal, RowIndex index, MessageFactors factors,
               int reduction, Input maxima, Output out) {
  const auto reduce = reduction == kSum   ? reduce_messages<kSum>
                      : reduction == kMax ? reduce_messages<kMax>
                                          : reduce_messages<kCountTies>;
  reduce(launch, traversal, index, factors, maxima, out);
}

void propagate_backward(Launch launch, Traversal traversal, RowIndex index, MessageFactors factors,
                        Input maxima, Input d_out, MessageGradients gradients) {
  const Faults faults = launch.faults;
  for_each_edge_range(launch, traversal, d_out.columns,
                      [=] KG_DEVICE(Sender sender, Span edges, OneColumn column) {
                        send_gradients(faults, traversal, index, factors, maxima, d_out, nullptr,
                                       gradients, sender, edges, column);
                      });
}

}  // namespace kgfast
