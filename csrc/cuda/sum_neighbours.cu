#include "cuda/edges.h"

namespace kgfast {

void sum_neighbours(Launch launch, Edges edges, Input x, Output out) {
  check_offsets(launch, edges.offsets, edges.neighbours.size);
  clear(launch, out);
  add_neighbours<1>(launch, edges, x, out);
}

void edge_dots(Launch launch, Edges edges, Input left, Input right, Vector<float> out) {
  const Faults faults = launch.faults;
  check_offsets(launch, edges.offsets, edges.neighbours.size);
  for_each_item(launch, edges.neighbours.size, [=] KG_DEVICE(Index edge) {
    float total = 0;
    if (faults.check_range(edges.neighbours[edge], right.rows)) {
      const float *a = left[find_row(edges.offsets, edge)], *b = right[edges.neighbours[edge]];
      for (Index i = 0; i < left.columns; ++i) total += a[i] * b[i];
    }
    out[edge] = total;
  });
}

}  // namespace kgfast
