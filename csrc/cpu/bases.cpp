// Rows of basis-decomposed weights, made only for the (column, relation) pairs that are in use.
#include <vector>

#include "cpu/edges.h"

namespace kgfast {

void mix_bases(Launch launch, Edges pairs, Bases bases, Output out) {
  if (!validate(launch, pairs, bases.coefficients.rows)) return;
  const Index count = bases.coefficients.columns;
  const Index parts = count_parts(launch, out.rows * out.columns * count / 4);
  parallel_parts(launch, parts, [&](Index part) {
    const Span columns = split_rows(pairs.offsets, part, parts);
    for (Index column = columns.begin; column < columns.end; ++column) {
      const Input column_bases = bases.get_column(bases.vectors, column);
      for (Index row = pairs.offsets[column]; row < pairs.offsets[column + 1]; ++row) {
        const float* factors = bases.coefficients[pairs.neighbours[row]];
        for_each_vector(out.columns, [&](Index i, Index lanes) {
          Floats even{}, odd{};
          Index b = 0;
          for (; b + 1 < count; b += 2) {
            even += factors[b] * load(column_bases[b] + i, lanes);
            odd += factors[b + 1] * load(column_bases[b + 1] + i, lanes);
          }
          if (b < count) even += factors[b] * load(column_bases[b] + i, lanes);
          store(out[row] + i, even + odd, lanes);
        });
      }
    }
  });
}

void mix_bases_backward(Launch launch, Edges pairs, Bases bases, Input d_out, Output d_vectors,
                        Output d_coefficients) {
  if (!validate(launch, pairs, bases.coefficients.rows)) return;
  const Index count = bases.coefficients.columns, cells = bases.coefficients.rows * count;
  const Index parts = count_parts(launch, (d_out.rows + pairs.nodes()) * d_out.columns * count / 4);
  // Lanes are summed only at the end, and threads in a fixed order.
  std::vector<Floats> totals(parts * cells);
  parallel_parts(launch, parts, [&](Index part) {
    const Span columns = split_rows(pairs.offsets, part, parts);
    for (Index column = columns.begin; column < columns.end; ++column) {
      const Input column_bases = bases.get_column(bases.vectors, column);
      const Output d_column_bases = bases.get_column(d_vectors, column);
      const Index begin = pairs.offsets[column], end = pairs.offsets[column + 1];
      for (Index b = 0; b < count && begin == end; ++b)
        std::fill_n(d_column_bases[b], d_column_bases.columns, 0.0f);
      for (Index row = begin; row < end; ++row) {
        const float* factors = bases.coefficients[pairs.neighbours[row]];
        Floats* sums = &totals[part * cells + pairs.neighbours[row] * count];
        for_each_vector(d_out.columns, [=](Index i, Index lanes) {
          const Floats upstream = load(d_out[row] + i, lanes);
          for (Index b = 0; b < count; ++b) {
            const Floats previous = row == begin ? Floats{} : load(d_column_bases[b] + i, lanes);
            store(d_column_bases[b] + i, previous + factors[b] * upstream, lanes);
            sums[b] += upstream * load(column_bases[b] + i, lanes);
          }
        });
      }
    }
  });
  for (Index i = 0; i < parts * cells; ++i) {
    d_coefficients[i % cells / count][i % count] += sum_lanes(totals[i]);
  }
}

}  // namespace kgfast
