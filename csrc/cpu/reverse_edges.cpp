#include <numeric>
#include <vector>

#include "cpu/edges.h"

namespace kgfast {

// Rows are sorted by descending in-degree. Hubs then share cache lines, and the loop over a row's
// edges runs as often as the one before it, which the processor can predict.
void reverse_edges(Launch launch, Edges edges, Vector<Index> offsets, Vector<Node> sources,
                   Vector<float> weights, Vector<float> divisors, Vector<Node> row_nodes,
                   Vector<Node> node_rows) {
  const Index nodes = edges.nodes();
  if (!validate(launch, edges, nodes)) return;
  std::vector<Index> degrees(nodes);
  for (Index edge = 0; edge < sources.size; ++edge) ++degrees[edges.neighbours[edge]];
  Index max_degree = 0;
  for (const Index degree : degrees) max_degree = max(max_degree, degree);
  std::vector<Node> starts(max_degree + 2);
  for (const Index degree : degrees) ++starts[max_degree - degree + 1];
  std::partial_sum(starts.begin(), starts.end(), starts.begin());
  for (Node node = 0; node < nodes; ++node) {
    row_nodes[node_rows[node] = starts[max_degree - degrees[node]]++] = node;
  }
  std::vector<Index>& cursors = degrees;
  offsets[0] = 0;
  for (Index row = 0; row < nodes; ++row) {
    offsets[row + 1] = offsets[row] + degrees[row_nodes[row]];
    cursors[row_nodes[row]] = offsets[row];
  }
  // Every thread reads all the edges, and writes those that lead to its own nodes.
  const Index parts = min<Index>(4, count_parts(launch, sources.size));
  parallel_parts(launch, parts, [&](Index part) {
    const Span assigned_nodes = split_range(nodes, part, parts);
    for (Node row = 0; row < nodes; ++row) {
      if (row + 16 < nodes) prefetch_read(&edges.offsets[row_nodes[row + 16]]);
      if (row + 8 < nodes) prefetch_read(edges.neighbours.data + edges.offsets[row_nodes[row + 8]]);
      const Index begin = edges.offsets[row_nodes[row]], end = edges.offsets[row_nodes[row] + 1];
      double total = weights ? 0 : end - begin;
      for (Index edge = begin; edge < end && weights; ++edge) {
        if (launch.faults.check_weight(edges.weights[edge])) total += edges.weights[edge];
      }
      if (part == 0) divisors[row] = weights ? total > 0 : total;
      for (Index edge = begin; edge < end; ++edge) {
        const Node target = edges.neighbours[edge];
        if (target < assigned_nodes.begin || target >= assigned_nodes.end) continue;
        const Index index = cursors[target]++;
        sources[index] = row;
        if (weights) weights[index] = total > 0 ? edges.weights[edge] / total : 0;
      }
    }
  });
}

}  // namespace kgfast
