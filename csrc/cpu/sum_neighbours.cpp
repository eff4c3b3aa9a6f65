#include "cpu/edges.h"

namespace kgfast {
namespace {

// Keeps kVectors of a row's sums in registers. Only the last may be partly filled.
template <int kVectors>
void sum_columns(Faults faults, Edges edges, Span nodes, Input x, Output out) {
  const Index tail = out.columns - (kVectors - 1) * kLanes, last = edges.neighbours.size - 1;
  const bool exceeds_cache = x.rows * x.stride > 1 << 17;
  for (Index node = nodes.begin; node < nodes.end; ++node) {
    const auto count = [&](int v) { return v + 1 < kVectors ? kLanes : tail; };
    Floats sums[kVectors];
#pragma GCC unroll 8
    for (Floats& sum : sums) sum = Floats{};
    const Span span = edges.get_span(faults, node);
    for (Index edge = span.begin; edge < span.end; ++edge) {
      if (!faults.check_range(edges.neighbours[edge], x.rows)) return;
      if (exceeds_cache) prefetch(x[edges.neighbours[min(edge + 8, last)]], kVectors * kLanes);
      const float *row = x[edges.neighbours[edge]], weight = edges.weight(edge);
#pragma GCC unroll 8
      for (int v = 0; v < kVectors; ++v) sums[v] += weight * load(row + v * kLanes, count(v));
    }
#pragma GCC unroll 8
    for (int v = 0; v < kVectors; ++v) store(out[node] + v * kLanes, sums[v], count(v));
  }
}

}  // namespace

void sum_neighbours(Launch launch, Edges edges, Input x, Output out) {
  const Index parts = count_parts(launch, (edges.neighbours.size + out.rows) * out.columns / 4);
  parallel_parts(launch, parts, [&](Index part) {
    const Span nodes = split_rows(edges.offsets, part, parts);
    for (Index column = 0, width; column < out.columns; column += width) {
      const Index vectors = ceil_div(out.columns - column, kLanes);
      const int vector_count = vectors >= 8 ? 8 : vectors >= 4 ? 4 : vectors >= 2 ? 2 : 1;
      const auto sum = vector_count == 8   ? sum_columns<8>
                       : vector_count == 4 ? sum_columns<4>
                       : vector_count == 2 ? sum_columns<2>
                                           : sum_columns<1>;
      width = min<Index>(vector_count * kLanes, out.columns - column);
      sum(launch.faults, edges, nodes, x.block(0, column, x.rows, width),
          out.block(0, column, out.rows, width));
    }
  });
}

void edge_dots(Launch launch, Edges edges, Input left, Input right, Vector<float> out) {
  if (!validate(launch, edges, right.rows)) return;
  const Index parts = count_parts(launch, edges.neighbours.size * left.columns / 4);
  parallel_parts(launch, parts, [&](Index part) {
    const Span nodes = split_rows(edges.offsets, part, parts);
    for (Index node = nodes.begin; node < nodes.end; ++node) {
      for (Index edge = edges.offsets[node]; edge < edges.offsets[node + 1]; ++edge)
        out[edge] = dot(left[node], right[edges.neighbours[edge]], left.columns);
    }
  });
}

}  // namespace kgfast
