// GPU work is partitioned by entries, not by rows, so that a hub's edges span several threads.
#pragma once

#include "common/graph_kernels.h"
#include "cuda/packs.h"

namespace kgfast {

// The row that holds an entry. Whatever the offsets are, this is a row.
KG_DEVICE inline Index find_row(Ids offsets, Index entry) {
  Index row = 0;
  for (Index size = offsets.size - 1; size > 1; size -= size / 2) {
    if (offsets[row + size / 2] <= entry) row += size / 2;
  }
  return row;
}

// Calls visit(row, span) for each row's segment of a range of entries.
template <class Visit>
KG_DEVICE void for_each_row_segment(Ids offsets, Span range, Visit visit) {
  for (Index row = -1; range.begin < range.end;) {
    const bool is_next = row >= 0 && row + 2 < offsets.size && offsets[row + 2] > range.begin;
    row = is_next ? row + 1 : find_row(offsets, range.begin);
    const Index end = min(range.end, offsets[row + 1]);
    if (end <= range.begin) return;  // the offsets are invalid, which check_offsets reports
    visit(row, Span{range.begin, end});
    range.begin = end;
  }
}

// Adjacent columns of a row, aligned so that they move in one instruction.
template <int kWidth>
struct alignas(kWidth * sizeof(float)) Columns {
  float at[kWidth];
};

template <int kWidth>
KG_DEVICE Columns<kWidth> load_columns(const float* first) {
  return *reinterpret_cast<const Columns<kWidth>*>(first);
}

// The weighted sum of the rows of `x` that a span of edges names, in kWidth columns from `column`.
template <int kWidth>
KG_DEVICE Columns<kWidth> sum_sources(Faults faults, Edges edges, Span span, Input x,
                                      Index column) {
  constexpr int kBatch = 4;  // loads in flight
  Columns<kWidth> total{};
  for (Index edge = span.begin; edge < span.end; edge += kBatch) {
    Node ids[kBatch];
    for (int i = 0; i < kBatch; ++i) ids[i] = edges.neighbours[min(edge + i, span.end - 1)];
    for (const Node id : ids) {
      if (!faults.check_range(id, x.rows)) return total;
    }
    Columns<kWidth> values[kBatch], batch_total{};
    for (int i = 0; i < kBatch; ++i) values[i] = load_columns<kWidth>(x[ids[i]] + column);
    for (int i = 0; i < kBatch; ++i) {
      const float weight = edges.weight(min(edge + i, span.end - 1));
      for (int j = 0; j < kWidth; ++j) {
        batch_total.at[j] += edge + i < span.end ? weight * values[i].at[j] : 0;
      }
    }
    for (int j = 0; j < kWidth; ++j) total.at[j] += batch_total.at[j];
  }
  return total;
}

// Adds sum_neighbours to `out`. Each thread sums kWidth columns over a range of edges, and adjacent
// threads take adjacent columns. The rows of `x` must be aligned for Columns<kWidth>.
template <int kWidth, class Sum>
void add_neighbours(Launch launch, Edges edges, Input x, Matrix<Sum> out) {
  const Faults faults = launch.faults;
  const Index edge_count = edges.neighbours.size, group_count = out.columns / kWidth;
  if (out.rows == 0) return;
  // A small job still needs many threads.
  const Index length = edge_count * group_count < (1 << 21) ? 8 : 64;
  for_each_item(launch, ceil_div(edge_count, length) * group_count, [=] KG_DEVICE(Index item) {
    const Index column = item % group_count * kWidth, first = item / group_count * length;
    const Span range{first, min(edge_count, first + length)};
    for_each_row_segment(edges.offsets, range, [&](Index node, Span span) {
      const Columns<kWidth> total = sum_sources<kWidth>(faults, edges, span, x, column);
      for (int i = 0; i < kWidth; ++i) {
        if (total.at[i] != 0) atomic_add(out[node] + column + i, Sum{total.at[i]});
      }
    });
  });
}

inline void check_offsets(Launch launch, Ids offsets, Index size) {
  const Faults faults = launch.faults;
  for_each_item(launch, offsets.size - 1,
                [=] KG_DEVICE(Index row) { faults.span(offsets, row, size); });
}

inline void clear(Launch launch, Output out) {
  for_each_item(launch, out.rows * out.columns,
                [=] KG_DEVICE(Index item) { out[item / out.columns][item % out.columns] = 0; });
}

}  // namespace kgfast
