#include "cuda/edges.h"

namespace kgfast {

// A thread per element of the result.
void mix_bases(Launch launch, Edges pairs, Bases bases, Output out) {
  const Faults faults = launch.faults;
  check_offsets(launch, pairs.offsets, out.rows);
  for_each_item(launch, out.rows * out.columns, [=] KG_DEVICE(Index item) {
    const Index row = item / out.columns, i = item % out.columns;
    if (!faults.check_range(pairs.neighbours[row], bases.coefficients.rows)) return;
    const Input column_bases = bases.get_column(bases.vectors, find_row(pairs.offsets, row));
    const float* factors = bases.coefficients[pairs.neighbours[row]];
    float total = 0;
    for (Index b = 0; b < column_bases.rows; ++b) total += factors[b] * column_bases[b][i];
    out[row][i] = total;
  });
}

void mix_bases_backward(Launch launch, Edges pairs, Bases bases, Input d_out, Output d_vectors,
                        Output d_coefficients) {
  const Faults faults = launch.faults;
  const Index count = bases.coefficients.columns, width = d_out.columns;
  for_each_item(launch, pairs.nodes() * count * width, [=] KG_DEVICE(Index item) {
    const Index i = item % width, b = item / width % count, column = item / width / count;
    const Span span = pairs.get_span(faults, column);
    float total = 0;
    for (Index row = span.begin; row < span.end; ++row) {
      const Node relation = pairs.neighbours[row];
      if (faults.check_range(relation, bases.coefficients.rows)) {
        total += bases.coefficients[relation][b] * d_out[row][i];
      }
    }
    bases.get_column(d_vectors, column)[b][i] = total;
  });
  for_each_item(launch, d_out.rows * count, [=] KG_DEVICE(Index item) {
    const Index row = item / count, b = item % count;
    if (!faults.check_range(pairs.neighbours[row], bases.coefficients.rows)) return;
    const float* vector = bases.get_column(bases.vectors, find_row(pairs.offsets, row))[b];
    float total = 0;
    for (Index i = 0; i < width; ++i) total += vector[i] * d_out[row][i];
    atomic_add(d_coefficients[pairs.neighbours[row]] + b, total);
  });
}

}  // namespace kgfast
