// One launch for all the groups, where cuBLAS would take one for each. A thread keeps a column of
// kTile sums in registers, so each value that it reads from the other operand is used kTile times.
#include "cuda/edges.h"

namespace kgfast {

constexpr Index kTile = 8;

void grouped_matmul(Launch launch, Ids bounds, Input x, Input weights, bool transposed,
                    Output out) {
  const Index width = out.columns, depth = x.columns;
  check_offsets(launch, bounds, x.rows);
  for_each_item(launch, ceil_div(x.rows, kTile) * width, [=] KG_DEVICE(Index item) {
    const Index column = item % width, first = item / width * kTile;
    for_each_row_segment(bounds, {first, min(x.rows, first + kTile)}, [&](Index group, Span rows) {
      const float* weight =
          transposed ? weights[group * width + column] : weights[group * depth] + column;
      const Index step = transposed ? 1 : weights.stride;
      float sums[kTile] = {};
      for (Index k = 0; k < depth; ++k) {
        const float value = weight[k * step];
        for (Index i = 0; i < kTile; ++i)
          sums[i] += x[min(rows.begin + i, rows.end - 1)][k] * value;
      }
      for (Index i = 0; i < kTile; ++i) {
        if (rows.begin + i < rows.end) out[rows.begin + i][column] = sums[i];
      }
    });
  });
}

void grouped_outer(Launch launch, Ids bounds, Input x, Input d_out, Output d_weights) {
  constexpr Index kRowsPerThread = 256;
  const Index width = d_out.columns, depth = x.columns, tiles = ceil_div(depth, kTile);
  check_offsets(launch, bounds, x.rows);
  clear(launch, d_weights);
  for_each_item(
      launch, ceil_div(x.rows, kRowsPerThread) * tiles * width, [=] KG_DEVICE(Index item) {
        const Index column = item % width, first_depth = item / width % tiles * kTile;
        const Index first = item / width / tiles * kRowsPerThread;
        for_each_row_segment(
            bounds, {first, min(x.rows, first + kRowsPerThread)}, [&](Index group, Span rows) {
              float sums[kTile] = {};
              for (Index row = rows.begin; row < rows.end; ++row) {
                const float upstream = d_out[row][column];
                for (Index i = 0; i < kTile; ++i)
                  sums[i] += x[row][min(first_depth + i, depth - 1)] * upstream;
              }
              for (Index i = 0; i < kTile; ++i) {
                if (first_depth + i < depth)
                  atomic_add(d_weights[group * depth + first_depth + i] + column, sums[i]);
              }
            });
      });
}

}  // namespace kgfast
