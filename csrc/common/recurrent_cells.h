// The gates of GRU and LSTM cells, in torch's order. Each back end includes this once, after its
// own thread_group.h.
#pragma once

#include <cmath>

#include "common/kernels.h"

namespace kgfast {

KG_DEVICE inline float compute_sigmoid(float x) {
  const float small = fast_exp(-fabsf(x));
  return (x < 0 ? small : 1.0f) / (1 + small);
}

KG_DEVICE inline float compute_tanh(float x) { return 2 * compute_sigmoid(2 * x) - 1; }

void gru_cell(Launch launch, CellStep step, Input recurrent, Vector<const float> bias,
              Output state) {
  const Index width = state.columns;
  for_each_row(launch, state.rows, 8 * width, [=] KG_DEVICE(ThreadGroup group, Index row) {
    float *gates = step.gates[row], *to = state[row];
    const float *from_state = recurrent[row], *previous = step.previous[row];
    const Random random = step.dropout.row(row);
    group.for_each(width, [=](Index i) {
      const Index j = width + i, k = 2 * width + i;
      const float reset = compute_sigmoid(gates[i] + from_state[i] + bias[i]);
      const float update = compute_sigmoid(gates[j] + from_state[j] + bias[j]);
      const float candidate = compute_tanh(gates[k] + reset * from_state[k] + bias[k]);
      gates[i] = reset, gates[j] = update, gates[k] = candidate;
      to[i] = candidate + update * (previous[i] - candidate);
    });
    group.for_each(width, [=](Index i) { to[i] *= step.dropout.factor(random, i); });
  });
}

void gru_cell_backward(Launch launch, CellStep step, Output recurrent, Output d_state) {
  const Index width = d_state.columns;
  for_each_row(launch, d_state.rows, 4 * width, [=] KG_DEVICE(ThreadGroup group, Index row) {
    float *gates = step.gates[row], *from_state = recurrent[row], *gradient = d_state[row];
    const float* previous = step.previous[row];
    const Random random = step.dropout.row(row);
    group.for_each(width, [=](Index i) { gradient[i] *= step.dropout.factor(random, i); });
    group.for_each(width, [=](Index i) {
      const Index j = width + i, k = 2 * width + i;
      const float reset = gates[i], update = gates[j], candidate = gates[k];
      const float d_candidate = gradient[i] * (1 - update) * (1 - candidate * candidate);
      const float d_reset = d_candidate * from_state[k] * reset * (1 - reset);
      const float d_update = gradient[i] * (previous[i] - candidate) * update * (1 - update);
      gates[i] = from_state[i] = d_reset;
      gates[j] = from_state[j] = d_update;
      gates[k] = d_candidate, from_state[k] = d_candidate * reset;
      gradient[i] *= update;
    });
  });
}

void lstm_cell(Launch launch, CellStep step, Vector<const float> bias, Output cell, Output state) {
  const Index width = state.columns;
  for_each_row(launch, state.rows, 8 * width, [=] KG_DEVICE(ThreadGroup group, Index row) {
    float *gates = step.gates[row], *memory = cell[row], *to = state[row];
    const float* previous = step.previous[row];
    const Random random = step.dropout.row(row);
    group.for_each(width, [=](Index i) {
      const Index j = width + i, k = 2 * width + i, l = 3 * width + i;
      const float input = compute_sigmoid(gates[i] + bias[i]);
      const float forget = compute_sigmoid(gates[j] + bias[j]);
      const float candidate = compute_tanh(gates[k] + bias[k]);
      const float output = compute_sigmoid(gates[l] + bias[l]);
      const float sum = forget * previous[i] + input * candidate;
      gates[i] = input, gates[j] = forget, gates[k] = candidate, gates[l] = output;
      memory[i] = sum;
      to[i] = output * compute_tanh(sum);
    });
    group.for_each(width, [=](Index i) { to[i] *= step.dropout.factor(random, i); });
  });
}

void lstm_cell_backward(Launch launch, CellStep step, Input cell, Output d_state, Output d_cell) {
  const Index width = d_state.columns;
  for_each_row(launch, d_state.rows, 4 * width, [=] KG_DEVICE(ThreadGroup group, Index row) {
    float *gates = step.gates[row], *gradient = d_state[row], *d_memory = d_cell[row];
    const float *previous = step.previous[row], *memory = cell[row];
    const Random random = step.dropout.row(row);
    group.for_each(width, [=](Index i) { gradient[i] *= step.dropout.factor(random, i); });
    group.for_each(width, [=](Index i) {
      const Index j = width + i, k = 2 * width + i, l = 3 * width + i;
      const float input = gates[i], forget = gates[j], candidate = gates[k], output = gates[l];
      const float activation = compute_tanh(memory[i]);
      const float d_sum = d_memory[i] + gradient[i] * output * (1 - activation * activation);
      gates[i] = d_sum * candidate * input * (1 - input);
      gates[j] = d_sum * previous[i] * forget * (1 - forget);
      gates[k] = d_sum * input * (1 - candidate * candidate);
      gates[l] = gradient[i] * activation * output * (1 - output);
      d_memory[i] = d_sum * forget;
    });
  });
}

}  // namespace kgfast
