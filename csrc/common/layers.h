// Look-up, activation, dropout and complex arithmetic. Each back end includes this once, after its
// own thread_group.h.
#pragma once

#include <cmath>

#include "common/kernels.h"

namespace kgfast {

void look_up(Launch launch, Input table, Ids ids, Dropout dropout, Output out) {
  const Faults faults = launch.faults;
  for_each_row(launch, out.rows, out.columns, [=] KG_DEVICE(ThreadGroup group, Index row) {
    float* to = out[row];
    prefetch_ahead(table, ids, row);
    if (!faults.check_range(ids[row], table.rows)) {
      group.for_each(out.columns, [=](Index i) { to[i] = 0; });
      return;
    }
    const float* from = table[ids[row]];
    const Random random = dropout.row(row);
    group.for_each(out.columns, [=](Index i) { to[i] = from[i] * dropout.factor(random, i); });
  });
}

void look_up_backward(Launch launch, Input d_out, Ids ids, Dropout dropout, Output d_table) {
  const Faults faults = launch.faults;
  for_each_id(launch, ids, d_out.columns, [=] KG_DEVICE(ThreadGroup group, Index row) {
    prefetch_ahead(d_table, ids, row);
    if (!faults.check_range(ids[row], d_table.rows)) return;
    const float* from = d_out[row];
    float* to = d_table[ids[row]];
    const Random random = dropout.row(row);
    group.for_each(d_out.columns,
                   [=](Index i) { group.add(to + i, from[i] * dropout.factor(random, i)); });
  });
}

void activate(Launch launch, Output x, Vector<const float> bias, Dropout dropout) {
  for_each_row(launch, x.rows, x.columns, [=] KG_DEVICE(ThreadGroup group, Index row) {
    float* values = x[row];
    const Random random = dropout.row(row);
    group.for_each(x.columns, [=](Index i) {
      const float sum = values[i] + bias[i];
      values[i] = (sum < 0 ? 0.0f : sum) * dropout.factor(random, i);  // NaN stays NaN
    });
  });
}

void activate_backward(Launch launch, Output gradient, Input y, float dropout_rate) {
  const float keep_scale = 1.0f / (1.0f - dropout_rate);
  for_each_row(launch, y.rows, y.columns, [=] KG_DEVICE(ThreadGroup group, Index row) {
    float* values = gradient[row];
    const float* result = y[row];
    group.for_each(y.columns, [=](Index i) { values[i] *= result[i] > 0 ? keep_scale : 0.0f; });
  });
}

void complex_product(Launch launch, Input a, Input b, bool conjugate, bool accumulate, Output out) {
  const Index half = out.columns / 2;
  const float sign = conjugate ? -1.0f : 1.0f;
  for_each_row(launch, out.rows, out.columns, [=] KG_DEVICE(ThreadGroup group, Index row) {
    const float *x = a[row], *y = b[row];
    float* to = out[row];
    if (!accumulate) group.for_each(half, [=](Index i) { to[i] = to[half + i] = 0; });
    group.for_each(half, [=](Index i) {
      const float real = y[i], imaginary = sign * y[half + i];
      to[i] += x[i] * real - x[half + i] * imaginary;
      to[half + i] += x[i] * imaginary + x[half + i] * real;
    });
  });
}

// These two also add the gradient, times scale / 3, to `to` if it is given.
KG_DEVICE inline float sum_cubes(ThreadGroup group, const float* x, Index count, float scale,
                                 float* to) {
  if (to) group.for_each(count, [=](Index i) { group.add(to + i, scale * fabsf(x[i]) * x[i]); });
  return group.sum<float>(count, [=](Index i) { return fabsf(x[i]) * x[i] * x[i]; });
}

KG_DEVICE inline float sum_cubed_moduli(ThreadGroup group, const float* x, Index half, float scale,
                                        float* to) {
  const auto squared_modulus = [=](Index i) { return x[i] * x[i] + x[half + i] * x[half + i]; };
  if (to) {
    group.for_each(half, [=](Index i) {
      const float gradient_scale = scale * sqrtf(squared_modulus(i));
      group.add(to + i, gradient_scale * x[i]);
      group.add(to + half + i, gradient_scale * x[half + i]);
    });
  }
  return group.sum<float>(half,
                          [=](Index i) { return squared_modulus(i) * sqrtf(squared_modulus(i)); });
}

void cubic_penalty(Launch launch, Input table, Ids ids, Vector<const float> weight, bool is_complex,
                   Vector<float> penalty, Output d_table) {
  const Faults faults = launch.faults;
  const Index half = table.columns / 2;
  for_each_id(launch, ids, table.columns, [=] KG_DEVICE(ThreadGroup group, Index row) {
    const float scale = weight[row];
    float total = 0;
    if (scale != 0 && faults.check_range(ids[row], table.rows)) {
      const float* x = table[ids[row]];
      float* to = d_table ? d_table[ids[row]] : nullptr;
      total = is_complex ? sum_cubed_moduli(group, x, half, 3 * scale, to)
                         : sum_cubes(group, x, table.columns, 3 * scale, to);
    }
    if (group.is_leader()) penalty[row] = scale * total;
  });
}

// `targets` is contiguous. A single thread group runs it, since each weight depends on the target
// count.
void target_weights(Launch launch, Matrix<const Index> targets, float scale,
                    Vector<float> unit_weights, Vector<float> row_totals,
                    Vector<float> slot_weights) {
  for_each_row(launch, 1, 1, [=] KG_DEVICE(ThreadGroup group, Index) {
    const Index size = targets.rows * targets.columns;
    const auto is_target = [=](Index i) { return targets.data[i] != kNoRow; };
    const float weight = scale / max(1, group.sum<int>(size, is_target));
    group.for_each(unit_weights.size, [=](Index i) { unit_weights[i] = weight; });
    group.for_each(slot_weights.size, [=](Index i) { slot_weights[i] = is_target(i) * weight; });
    group.for_each(row_totals.size, [=](Index row) {
      int count = 0;
      for (Index i = 0; i < targets.columns; ++i) count += targets[row][i] != kNoRow;
      row_totals[row] = count * weight;
    });
  });
}

}  // namespace kgfast
