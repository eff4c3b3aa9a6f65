// A path GNN's node update. Each tile of rows stays in cache from its gather to its residual.
#include <cmath>
#include <type_traits>

#include "common/propagation_kernels.h"
#include "cpu/product.h"
#include "cpu/thread_group.h"

namespace kgfast {
namespace {

constexpr Index kTileRows = 96;
constexpr float kEpsilon = 1e-5f;  // that of torch's layer norm

// Calls body(width), with a compile-time constant for the usual widths, whose loops then unroll.
template <class Body>
void dispatch_width(Index width, Body body) {
  if (width == 16) return body(std::integral_constant<Index, 16>{});
  if (width == 32) return body(std::integral_constant<Index, 32>{});
  body(width);
}

bool validate_previous_rows(Faults faults, const NodeUpdate& update) {
  Index highest = -1;
  for (Index row = 0; row < update.previous_rows.size; ++row)
    highest = max(highest, update.previous_rows[row]);
  return highest < 0 || faults.check_range(highest, update.states.rows);
}

// Calls body(part, rows, panels), where `panels` holds `weight`. A part's rows are fixed, so that
// its sums are reproducible.
template <class Body>
void for_each_part(Launch launch, Index row_count, Index max_part_count, Operand weight,
                   Body body) {
  const Index parts = min(max_part_count, count_parts(launch, 64 * row_count));
  parallel_parts(launch, parts, [&](Index part) {
    thread_local Panels<Float32> panels;
    panels.pack(weight);
    body(part, split_range(row_count, part, parts, kTileRows), panels);
  });
}

// Adds x' y to kHeight rows of `out`, in two vectors of columns from `column`.
template <int kHeight, bool kIsFull>
void add_outer_block(Input x, Input y, Index first, Index column, Output out) {
  const Index count = kIsFull ? 2 * kLanes : y.columns - column;
  Floats sums[kHeight][2] = {};
  for (Index row = 0; row < x.rows; ++row) {
    const float *left = x[row] + first, *right = y[row] + column;
    const Floats low = load(right, count), high = load(right + kLanes, count - kLanes);
#pragma GCC unroll 4
    for (int i = 0; i < kHeight; ++i) sums[i][0] += left[i] * low, sums[i][1] += left[i] * high;
  }
#pragma GCC unroll 8
  for (int i = 0; i < 2 * kHeight; ++i) {
    float* to = out[first + i / 2] + column + i % 2 * kLanes;
    const Index lanes = count - i % 2 * kLanes;
    store(to, load(to, lanes) + sums[i / 2][i % 2], lanes);
  }
}

// out += x' y. The general product would transpose x first, which doubles the time at these widths.
void add_outer_products(Input x, Input y, Output out) {
  for (Index column = 0; column < y.columns; column += 2 * kLanes) {
    const bool is_full = column + 2 * kLanes <= y.columns;
    const auto add_four_rows = is_full ? add_outer_block<4, true> : add_outer_block<4, false>;
    Index first = 0;
    for (; first + 4 <= x.columns; first += 4) add_four_rows(x, y, first, column, out);
    for (; first < x.columns; ++first) add_outer_block<1, false>(x, y, first, column, out);
  }
}

KG_ALWAYS_INLINE void store_scaled(float* to, const float* from, float scale, Index size) {
  for_each_vector(
      size, [=](Index i, Index count) { store(to + i, scale * load(from + i, count), count); });
}

KG_ALWAYS_INLINE void store_zeros(float* to, Index size) {
  for_each_vector(size, [=](Index i, Index count) { store(to + i, Floats{}, count); });
}

// Stores [h, scale * message] of `row`.
template <class Width>
KG_ALWAYS_INLINE void gather_input(const NodeUpdate& update, Index row, Width width, float* to) {
  const Index previous = update.previous_rows[row];
  if (previous >= 0) store_scaled(to, update.states[previous], 1, width);
  if (previous < 0) store_zeros(to, width);
  const float scale = update.scales ? update.scales[row] : 1.0f;
  store_scaled(to + width, update.messages[row], scale, update.messages.columns);
}

template <class Width>
void update_tile(const Panels<Float32>& weight, const NodeUpdate& update, Span rows, Width width,
                 Output normalized, Vector<float> inverse_deviations, Output out) {
  thread_local Buffer inputs_buffer, sums_buffer;
  const Output inputs = inputs_buffer.matrix(rows.end - rows.begin, update.weight.rows);
  for (Index row = rows.begin; row < rows.end; ++row)
    gather_input(update, row, width, inputs[row - rows.begin]);
  const Output sums = sums_buffer.matrix(inputs.rows, width);
  weight.multiply({inputs.view()}, sums, false);
  const float *bias = update.affine[0], *gain = update.affine[1], *shift = update.affine[2];
  const float inverse_width = 1.0f / width;
  // Separate passes keep each row's long dependency chains from stalling the next row.
  float factors[kTileRows];
  for (Index row = 0; row < inputs.rows; ++row) {
    float* z = sums[row];
    Floats total{};
    for_each_vector(width, [&](Index i, Index n) { total += load(z + i, n) + load(bias + i, n); });
    factors[row] = sum_lanes(total) * inverse_width;
  }
  for (Index row = 0; row < inputs.rows; ++row) {
    float* z = sums[row];
    Floats squares{};
    for_each_vector(width, [&](Index i, Index n) {
      store(z + i, load(z + i, n) + load(bias + i, n) - factors[row], n);
      squares += load(z + i, n) * load(z + i, n);
    });
    factors[row] = sum_lanes(squares) * inverse_width + kEpsilon;
  }
  for (Index row = 0; row < inputs.rows; ++row) factors[row] = 1 / std::sqrt(factors[row]);
  for (Index row = 0; row < inputs.rows; ++row) {
    const float *z = sums[row], *h = inputs[row], factor = factors[row];
    float *to = out[rows.begin + row], *saved = normalized ? normalized[rows.begin + row] : nullptr;
    for_each_vector(width, [=](Index i, Index n) {
      const Floats x = load(z + i, n) * factor, y = x * load(gain + i, n) + load(shift + i, n);
      if (saved) store(saved + i, x, n);
      store(to + i, load(h + i, n) + (y < 0 ? Floats{} : y), n);
    });
    if (saved) inverse_deviations[rows.begin + row] = factor;
  }
}

// Fills `d_sums` with the gradient before the layer norm, and adds to that of `affine`.
template <class Width>
void normalize_backward(Input affine, Input normalized, const float* inverse_deviations,
                        Input d_out, Width width, Output d_sums, Output d_affine) {
  // Each vector of columns goes down the tile, with its totals in registers.
  for_each_vector(width, [&](Index i, Index n) {
    const Floats gain = load(affine[1] + i, n), shift = load(affine[2] + i, n);
    Floats d_gain = load(d_affine[1] + i, n), d_shift = load(d_affine[2] + i, n);
    for (Index row = 0; row < d_out.rows; ++row) {
      const Floats x = load(normalized[row] + i, n);
      const Floats d_y = x * gain + shift > 0 ? load(d_out[row] + i, n) : Floats{};
      d_gain += d_y * x, d_shift += d_y;
      store(d_sums[row] + i, d_y * gain, n);
    }
    store(d_affine[1] + i, d_gain, n), store(d_affine[2] + i, d_shift, n);
  });
  float means[kTileRows], projections[kTileRows];
  for (Index row = 0; row < d_out.rows; ++row) {
    Floats total{}, products{};
    for_each_vector(width, [&](Index i, Index n) {
      total += load(d_sums[row] + i, n);
      products += load(d_sums[row] + i, n) * load(normalized[row] + i, n);
    });
    means[row] = sum_lanes(total) * (1.0f / width);
    projections[row] = sum_lanes(products) * (1.0f / width);
  }
  for_each_vector(width, [&](Index i, Index n) {
    Floats d_bias = load(d_affine[0] + i, n);
    for (Index row = 0; row < d_out.rows; ++row) {
      const Floats centred = load(d_sums[row] + i, n) - means[row];
      const Floats d_z =
          inverse_deviations[row] * (centred - projections[row] * load(normalized[row] + i, n));
      store(d_sums[row] + i, d_z, n);
      d_bias += d_z;
    }
    store(d_affine[0] + i, d_bias, n);
  });
}

// Saved by the forward pass, with the gradient of its result.
struct BackwardInputs {
  Input normalized;
  Vector<const float> inverse_deviations;
  Input d_out;
};

// Differentiates the `count` rows that `rows` lists. `gradients` has one copy of the weights.
template <class Width>
void differentiate_tile(const Panels<Float32>& transposed_weight, const NodeUpdate& update,
                        const BackwardInputs& saved, const Index* rows, Index count, Width width,
                        const NodeUpdateGradients& gradients) {
  thread_local Buffer buffers[4];
  const Index input_width = update.weight.rows;
  const Output normalized = buffers[0].matrix(count, width),
               d_out = buffers[1].matrix(count, width);
  const Output d_sums = buffers[2].matrix(count, width);
  const Output inputs = buffers[3].matrix(count, input_width);
  float inverse_deviations[kTileRows];
  for (Index i = 0; i < count; ++i) {
    gather_input(update, rows[i], width, inputs[i]);
    store_scaled(normalized[i], saved.normalized[rows[i]], 1, width);
    store_scaled(d_out[i], saved.d_out[rows[i]], 1, width);
    inverse_deviations[i] = saved.inverse_deviations[rows[i]];
  }
  normalize_backward(update.affine, normalized.view(), inverse_deviations, d_out.view(), width,
                     d_sums, gradients.affine);
  add_outer_products(inputs.view(), d_sums.view(), gradients.weight);
  const Output d_inputs = inputs;
  transposed_weight.multiply({d_sums.view()}, d_inputs, false);
  for (Index i = 0; i < count; ++i) {
    const float *from = d_inputs[i], *residual = d_out[i];
    const float scale = update.scales ? update.scales[rows[i]] : 1.0f;
    store_scaled(gradients.messages[rows[i]], from + width, scale, input_width - width);
    const Index previous = update.previous_rows[rows[i]];
    if (previous < 0) continue;
    float* to = gradients.states[previous];
    for_each_vector(width, [=](Index j, Index n) {
      store(to + j, load(from + j, n) + load(residual + j, n), n);
    });
  }
}

}  // namespace

void update_nodes(Launch launch, NodeUpdate update, Output normalized,
                  Vector<float> inverse_deviations, Output out) {
  if (!validate_previous_rows(launch.faults, update)) return;
  dispatch_width(out.columns, [&](auto width) {
    const auto update_part = [&](Index, Span rows, const auto& weight) {
      for (Index first = rows.begin; first < rows.end; first += kTileRows) {
        const Span tile{first, min(rows.end, first + kTileRows)};
        update_tile(weight, update, tile, width, normalized, inverse_deviations, out);
      }
    };
    for_each_part(launch, out.rows, launch.threads, {update.weight}, update_part);
  });
}

// Under a sampled softmax gradient, most rows of `d_out` are zero. Tiles hold only the others.
void update_nodes_backward(Launch launch, NodeUpdate update, Input normalized,
                           Vector<const float> inverse_deviations, Input d_out,
                           NodeUpdateGradients gradients) {
  if (!validate_previous_rows(launch.faults, update)) return;
  const Index input_width = update.weight.rows;
  const BackwardInputs saved{normalized, inverse_deviations, d_out};
  dispatch_width(d_out.columns, [&](auto width) {
    const auto differentiate_part = [&](Index part, Span rows, const auto& transposed_weight) {
      NodeUpdateGradients own = gradients;
      own.weight = gradients.weight.slice(part * input_width, input_width);
      own.affine = gradients.affine.slice(3 * part, 3);
      Index tile[kTileRows], count = 0;
      for (Index row = rows.begin; row < rows.end; ++row) {
        if (has_nonzero(d_out[row], width)) {
          tile[count++] = row;
        } else {
          const Index previous = update.previous_rows[row];
          store_zeros(gradients.messages[row], input_width - width);
          if (previous >= 0) store_zeros(gradients.states[previous], width);
        }
        if (count == kTileRows || (count > 0 && row + 1 == rows.end)) {
          differentiate_tile(transposed_weight, update, saved, tile, count, width, own);
          count = 0;
        }
      }
    };
    for_each_part(launch, d_out.rows, gradients.affine.rows / 3, {update.weight, true},
                  differentiate_part);
  });
}

}  // namespace kgfast
