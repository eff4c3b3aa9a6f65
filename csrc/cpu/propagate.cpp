// A thread takes one query and a block of its columns, so no two threads write one cache line, and
// no edge needs a lock or an atomic. With few queries, the blocks share out every hub.
#include <memory>

#include "common/messages.h"
#include "cpu/thread_group.h"

namespace kgfast {
namespace {

template <int kVectors>
struct Registers {
  Floats at[kVectors];

  template <class Element>
  KG_ALWAYS_INLINE static Registers create(Element element) {
    Registers result;
#pragma GCC unroll 4
    for (int v = 0; v < kVectors; ++v) result.at[v] = element(v);
    return result;
  }
  KG_ALWAYS_INLINE Registers operator*(const Registers& other) const {
    return create([&](int v) { return at[v] * other.at[v]; });
  }
  KG_ALWAYS_INLINE Registers operator+(const Registers& other) const {
    return create([&](int v) { return at[v] + other.at[v]; });
  }
};

// kVectors whole vectors from the column `first` or, if kIsPartial, `count` lanes of one.
template <int kVectors, bool kIsPartial = false>
struct ColumnBlock {
  using Values = Registers<kVectors>;
  Index first, count;

  KG_ALWAYS_INLINE Values splat(float x) const {
    return Values::create([&](int) { return kgfast::splat(x); });
  }
  KG_ALWAYS_INLINE Values load(const float* row) const {
    return Values::create(
        [&](int v) { return kgfast::load(row + first + v * kLanes, kIsPartial ? count : kLanes); });
  }
  KG_ALWAYS_INLINE void store(float* row, Values x) const {
#pragma GCC unroll 4
    for (int v = 0; v < kVectors; ++v)
      kgfast::store(row + first + v * kLanes, x.at[v], kIsPartial ? count : kLanes);
  }
  KG_ALWAYS_INLINE void add(float* row, Values x) const { store(row, load(row) + x); }
  KG_ALWAYS_INLINE void maximize(float* row, Values x) const {
    const Values old = load(row);
    store(row, Values::create([&](int v) {
            const auto is_nan = x.at[v] != x.at[v];
            return (x.at[v] > old.at[v]) | is_nan ? x.at[v] : old.at[v];
          }));
  }
  KG_ALWAYS_INLINE Values where_equal(Values x, const float* row, Values result) const {
    const Values y = load(row);
    return Values::create([&](int v) { return x.at[v] == y.at[v] ? result.at[v] : Floats{}; });
  }
  KG_ALWAYS_INLINE void add_total(float* to, Values x) const {
    for (int v = 0; v < kVectors; ++v) *to += sum_lanes(x.at[v]);
  }
};

template <class Visit>
void for_each_sender(Faults faults, const Traversal& traversal, Index query, Visit visit) {
  const Span rows = traversal.senders.get_span(faults, query);
  for (Index row = rows.begin; row < rows.end; ++row) {
    const Index node = traversal.senders.nodes[row];
    if (!faults.check_range(node, traversal.graph.nodes())) return;
    visit(Sender{query, row, node}, traversal.graph.get_span(faults, node));
  }
}

// Calls visit(sender, edges, columns) for every sender and block of columns.
template <class Visit>
void for_each_block(Launch launch, const Traversal& traversal, Index width, Visit visit) {
  const Index query_count = traversal.senders.queries();
  const bool has_idle_threads = query_count * ceil_div(width, 4 * kLanes) < launch.threads;
  const Index block_width = has_idle_threads ? 16 : 4 * kLanes;
  const Index block_count = ceil_div(width, block_width);
  parallel_chunks(launch, query_count * block_count, 1, [&](Span item) {
    Index column = item.begin % block_count * block_width;
    const Index end = min(width, column + block_width);
    const auto visit_columns = [&](auto columns) {
      for_each_sender(launch.faults, traversal, item.begin / block_count,
                      [&](Sender sender, Span edges) { visit(sender, edges, columns); });
      column += columns.count;
    };
    if (end - column >= 4 * kLanes) visit_columns(ColumnBlock<4>{column, 4 * kLanes});
    if (end - column >= 2 * kLanes) visit_columns(ColumnBlock<2>{column, 2 * kLanes});
    while (column < end)
      visit_columns(ColumnBlock<1, true>{column, min<Index>(kLanes, end - column)});
  });
}

template <Reduction kReduction>
void reduce_messages(Launch launch, Traversal traversal, RowIndex index, MessageFactors factors,
                     Input maxima, Output out) {
  for_each_block(launch, traversal, out.columns, [&](Sender sender, Span edges, auto columns) {
    send_messages<kReduction>(launch.faults, traversal, index, factors, maxima, out, sender, edges,
                              columns);
  });
}

}  // namespace

void mark_receivers(Launch launch, Traversal traversal, Frontier frontier,
                    Matrix<std::int32_t> words) {
  const Faults faults = launch.faults;
  parallel_chunks(launch, frontier.queries(), 1, [&](Span item) {
    auto* bitmap = reinterpret_cast<std::uint32_t*>(words[item.begin]);
    const auto mark_node = [=](Index node) { bitmap[node >> 5] |= get_node_bit(node); };
    const Span rows = frontier.get_span(faults, item.begin);
    for (Index row = rows.begin; row < rows.end; ++row) {
      const Index node = frontier.nodes[row];
      if (faults.check_range(node, traversal.graph.nodes())) mark_node(node);
    }
    if (rows.end - rows.begin == traversal.graph.nodes()) return;
    for_each_sender(faults, traversal, item.begin, [&](Sender sender, Span edges) {
      for_each_visible_edge(faults, traversal, sender, edges,
                            [=](Index, Index, Index target) { mark_node(target); });
    });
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
  const auto has_gradient = std::make_unique<bool[]>(d_out.rows);
  parallel_chunks(launch, d_out.rows, 4096, [&](Span rows) {
    for (Index row = rows.begin; row < rows.end; ++row)
      has_gradient[row] = has_nonzero(d_out[row], d_out.columns);
  });
  if (gradients.weights) launch.threads = 1;  // every query and block adds to the same edges
  for_each_block(launch, traversal, d_out.columns, [&](Sender sender, Span edges, auto columns) {
    send_gradients(launch.faults, traversal, index, factors, maxima, d_out, has_gradient.get(),
                   gradients, sender, edges, columns);
  });
}

}  // namespace kgfast
