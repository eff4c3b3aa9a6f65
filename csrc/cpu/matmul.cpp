#include <algorithm>

#include "cpu/edges.h"
#include "cpu/product.h"
#include "cpu/thread_group.h"

namespace kgfast {
namespace {

template <class Engine>
void multiply_blocks(Operand left, Operand right, Output out, bool accumulate) {
  thread_local Panels<Engine> panels;
  const Index depth = left.columns();
  const Index depth_step = ceil_div(depth, ceil_div(depth, 512));
  const Index column_step = Panels<Engine>::get_cache_columns(depth_step);
  for (Index column = 0; column < out.columns; column += column_step) {
    const Index width = min(column_step, out.columns - column);
    for (Index depth_offset = 0; depth_offset < depth; depth_offset += depth_step) {
      const Index depth_count = min(depth_step, depth - depth_offset);
      panels.pack(right.block(depth_offset, column, depth_count, width));
      panels.multiply(left.block(0, depth_offset, out.rows, depth_count),
                      out.block(0, column, out.rows, width), accumulate || depth_offset > 0);
    }
  }
}

template <class Engine>
void parallel_matmul(Launch launch, Operand left, Operand right, Output out, bool accumulate) {
  const Index depth = left.columns();
  const Index parts = count_parts(launch, out.rows * out.columns * depth / 64);
  // Each thread prepares the whole of the operand that is not split, so split the longer side.
  const bool by_rows = out.rows > out.columns;
  parallel_parts(launch, parts, [&](Index part) {
    const Span rows =
        by_rows ? split_range(out.rows, part, parts, Engine::kRows) : Span{0, out.rows};
    const Span columns =
        by_rows ? Span{0, out.columns} : split_range(out.columns, part, parts, Engine::kColumns);
    const Index height = rows.end - rows.begin, width = columns.end - columns.begin;
    if (height == 0) return;
    multiply_blocks<Engine>(left.block(rows.begin, 0, height, depth),
                            right.block(0, columns.begin, depth, width),
                            out.block(rows.begin, columns.begin, height, width), accumulate);
  });
}

}  // namespace

void grouped_matmul(Launch launch, Ids bounds, Input x, Input weights, bool transposed,
                    Output out) {
  if (!validate_offsets(launch.faults, bounds, x.rows)) return;
  const Index height = transposed ? out.columns : x.columns;
  const Index chunk = max<Index>(256, (1 << 21) / (x.columns * out.columns));
  parallel_chunks(launch, x.rows, chunk, [&](Span rows) {
    Index group =
        std::upper_bound(bounds.data, bounds.data + bounds.size, rows.begin) - bounds.data - 1;
    for (Index count; rows.begin < rows.end; rows.begin += count, ++group) {
      count = min(rows.end, bounds[group + 1]) - rows.begin;
      if (count == 0) continue;
      multiply_blocks<Float32>({x.slice(rows.begin, count)},
                               {weights.slice(group * height, height), transposed},
                               out.slice(rows.begin, count), false);
    }
  });
}

void grouped_outer(Launch launch, Ids bounds, Input x, Input d_out, Output d_weights) {
  if (!validate_offsets(launch.faults, bounds, x.rows)) return;
  const Index groups = bounds.size - 1;
  launch.threads = count_parts(launch, (x.rows + 16 * groups) * x.columns * d_out.columns / 64);
  const auto multiply = [&](Launch launch, Index group) {
    const Index first = bounds[group], count = bounds[group + 1] - first;
    matmul(launch, {x.slice(first, count), true}, {d_out.slice(first, count)},
           d_weights.slice(group * x.columns, x.columns), false, false);
  };
  // A group with more than a thread's share of the rows gets all the threads.
  const auto is_large = [&](Index g) {
    return (bounds[g + 1] - bounds[g]) * launch.threads > x.rows;
  };
  Launch single_thread = launch;
  single_thread.threads = 1;
  parallel_chunks(launch, groups, 1, [&](Span span) {
    if (!is_large(span.begin)) multiply(single_thread, span.begin);
  });
  for (Index group = 0; group < groups; ++group) {
    if (is_large(group)) multiply(launch, group);
  }
}

void matmul(Launch launch, Operand left, Operand right, Output out, bool accumulate, bool fast) {
  if (out.rows == 0 || out.columns == 0) return;
  if (left.columns() == 0) {
    for (Index row = 0; row < out.rows && !accumulate; ++row) {
      std::memset(out[row], 0, out.columns * sizeof(float));
    }
    return;
  }
  (fast ? parallel_matmul<FastEngine> : parallel_matmul<Float32>)(launch, left, right, out,
                                                                  accumulate);
}

}  // namespace kgfast
