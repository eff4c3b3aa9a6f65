// Optimizer steps, each one pass that also clears the gradient. Included like layers.h.
#pragma once

#include <cmath>

#include "common/kernels.h"

namespace kgfast {

struct Slice {
  Index first, count;
  KG_HOST_DEVICE Slice(Index chunk, Index size)
      : first(chunk * kChunkSize), count(min(Index{kChunkSize}, size - first)) {}
};

KG_DEVICE inline void apply_adagrad(float& weight, float& squared_sum, float gradient_value,
                                    float step_size) {
  const float new_squared_sum = squared_sum + gradient_value * gradient_value;
  weight -= step_size * gradient_value / (sqrtf(new_squared_sum) + 1e-10f);
  squared_sum = new_squared_sum;
}

void sgd_step(Launch launch, Vector<float> weight, Vector<float> gradient, Vector<const float> rate,
              float decay) {
  for_each_row(launch, ceil_div(weight.size, kChunkSize), kChunkSize,
               [=] KG_DEVICE(ThreadGroup group, Index chunk) {
                 const Slice slice(chunk, weight.size);
                 float *w = weight.data + slice.first, *g = gradient.data + slice.first;
                 // A batch leaves most rows of a large table unchanged, and reading is cheaper than
                 // writing.
                 if (decay == 0 && group.is_all_zero(g, slice.count)) return;
                 const float step_size = rate[0];
                 group.for_each(slice.count, [=](Index i) {
                   w[i] -= step_size * (g[i] + decay * w[i]);
                   g[i] = 0;
                 });
               });
}

void adagrad_step(Launch launch, Vector<float> weight, Vector<float> gradient,
                  Vector<float> squared_sum, Vector<const float> rate, float decay) {
  for_each_row(launch, ceil_div(weight.size, kChunkSize), kChunkSize,
               [=] KG_DEVICE(ThreadGroup group, Index chunk) {
                 const Slice slice(chunk, weight.size);
                 float *w = weight.data + slice.first, *g = gradient.data + slice.first;
                 float* v = squared_sum.data + slice.first;
                 if (decay == 0 && group.is_all_zero(g, slice.count)) return;
                 const float step_size = rate[0];
                 group.for_each(slice.count, [=](Index i) {
                   apply_adagrad(w[i], v[i], g[i] + decay * w[i], step_size);
                   g[i] = 0;
                 });
               });
}

KG_DEVICE inline bool is_valid_row(Faults faults, Index id, Output table) {
  return id != kNoRow && faults.check_range(id, table.rows);
}

// If an id repeats, one of its rows is elected to accumulate the others and apply the update.
void row_step(Launch launch, SparseTable table, Output gradient, Ids ids,
              Vector<const float> rate) {
  const Output weight = table.weight, squared_sum = table.squared_sum;
  const Vector<std::int32_t> row_slots = table.row_slots;
  const Faults faults = launch.faults;
  const Index width = weight.columns;
  for_each_id(launch, ids, 1, [=] KG_DEVICE(ThreadGroup group, Index row) {
    if (group.is_leader() && is_valid_row(faults, ids[row], weight)) row_slots[ids[row]] = row;
  });
  for_each_id(launch, ids, width, [=] KG_DEVICE(ThreadGroup group, Index row) {
    if (!is_valid_row(faults, ids[row], weight) || row_slots[ids[row]] == row) return;
    float *from = gradient[row], *to = gradient[row_slots[ids[row]]];
    group.for_each(width, [=](Index i) { group.add(to + i, from[i]); });
  });
  for_each_row(launch, ids.size, 4 * width, [=] KG_DEVICE(ThreadGroup group, Index row) {
    const Index id = ids[row];
    prefetch_ahead(weight, ids, row);
    prefetch_ahead(squared_sum, ids, row);
    if (!is_valid_row(faults, id, weight) || row_slots[id] != row) return;
    float *w = weight[id], *g = gradient[row], *v = squared_sum ? squared_sum[id] : nullptr;
    const float step_size = rate[0];
    if (v == nullptr) return group.for_each(width, [=](Index i) { w[i] -= step_size * g[i]; });
    if (squared_sum.columns < width) {
      const float old_sum = *v;  // read by all before the barrier in `sum`
      const float new_sum =
          old_sum + group.sum<float>(width, [=](Index i) { return g[i] * g[i]; }) / width;
      const float scale = step_size / (sqrtf(new_sum) + 1e-10f);
      if (group.is_leader()) *v = new_sum;
      return group.for_each(width, [=](Index i) { w[i] -= scale * g[i]; });
    }
    group.for_each(width, [=](Index i) { apply_adagrad(w[i], v[i], g[i], step_size); });
  });
}

void adam_step(Launch launch, Vector<float> weight, Vector<float> gradient, Vector<float> mean,
               Vector<float> squared_sum, Vector<const float> rate, Ids step, float decay,
               float l2) {
  for_each_row(launch, ceil_div(weight.size, kChunkSize), kChunkSize,
               [=] KG_DEVICE(ThreadGroup group, Index chunk) {
                 constexpr float kBeta1 = 0.9f, kBeta2 = 0.999f, kEpsilon = 1e-8f;
                 const Slice slice(chunk, weight.size);
                 float *w = weight.data + slice.first, *g = gradient.data + slice.first;
                 float *m = mean.data + slice.first, *v = squared_sum.data + slice.first;
                 const float steps = static_cast<float>(step[0]);
                 const float root = sqrtf(1 - powf(kBeta2, steps));
                 const float step_size = rate[0] * root / (1 - powf(kBeta1, steps));
                 const float decay_factor = 1 - rate[0] * decay;
                 group.for_each(slice.count, [=](Index i) {
                   const float gradient_value = g[i] + l2 * w[i];
                   const float new_mean = kBeta1 * m[i] + (1 - kBeta1) * gradient_value;
                   const float new_squared_sum =
                       kBeta2 * v[i] + (1 - kBeta2) * gradient_value * gradient_value;
                   w[i] = w[i] * decay_factor -
                          step_size * new_mean / (sqrtf(new_squared_sum) + kEpsilon * root);
                   m[i] = new_mean;
                   v[i] = new_squared_sum;
                   g[i] = 0;
                 });
               });
}

}  // namespace kgfast
