// Batch norm with the ReLU and dropout that follow it. Each channel's statistics are expanded to
// its columns, so that one loop serves wide channels and those of a single value.
#include <cmath>
#include <vector>

#include "common/conve_kernels.h"
#include "cpu/thread_group.h"

namespace kgfast {
namespace {

using Columns = std::vector<float>;

template <class Value>
Columns expand_to_columns(const BatchNorm& layer, Value get_channel_value) {
  const Index size = layer.x.columns / layer.bias.size;
  Columns values(layer.x.columns);
  for (Index c = 0; c < layer.bias.size; ++c)
    std::fill_n(&values[c * size], size, get_channel_value(c));
  return values;
}

struct Means {
  double first = 0, second = 0;
};

// Each channel's means of two terms, which add(row, firsts, seconds) adds by column.
template <class Add>
std::vector<Means> compute_channel_means(Launch launch, const BatchNorm& layer, Add add) {
  const Index rows = layer.x.rows, columns = layer.x.columns, size = columns / layer.bias.size;
  const Index parts = count_parts(launch, rows * columns);
  std::vector<Columns> sums(parts);
  parallel_parts(launch, parts, [&](Index part) {
    sums[part].resize(2 * columns);
    const Span span = split_range(rows, part, parts);
    for (Index row = span.begin; row < span.end; ++row) {
      add(row, &sums[part][0], &sums[part][columns]);
    }
  });
  std::vector<Means> means(layer.bias.size);
  const double weight = 1.0 / max<Index>(1, rows * size);
  for (const Columns& part_sums : sums) {
    for (Index c = 0; c < layer.bias.size; ++c) {
      const float* from = &part_sums[c * size];
      means[c].first += weight * ThreadGroup{}.sum<float>(size, [=](Index i) { return from[i]; });
      means[c].second +=
          weight * ThreadGroup{}.sum<float>(size, [=](Index i) { return from[columns + i]; });
    }
  }
  return means;
}

float get_inverse_std(const BatchNorm& layer, Index channel) {
  return 1 / std::sqrt(layer.variance[channel] + layer.epsilon);
}

void compute_statistics(Launch launch, const BatchNorm& layer) {
  const Input x = layer.x;
  const Index size = x.columns / layer.bias.size;
  // Shifting by one of the values avoids cancellation when the mean is far from zero.
  const Columns pivots = expand_to_columns(layer, [&](Index c) { return x[0][c * size]; });
  const auto means =
      compute_channel_means(launch, layer, [&](Index row, float* sums, float* squares) {
        ThreadGroup{}.for_each(x.columns, [=, values = x[row], pivot = pivots.data()](Index i) {
          const float deviation = values[i] - pivot[i];
          sums[i] += deviation;
          squares[i] += deviation * deviation;
        });
      });
  for (Index c = 0; c < layer.bias.size; ++c) {
    layer.mean[c] = pivots[c * size] + means[c].first;
    layer.variance[c] = max(means[c].second - means[c].first * means[c].first, 0.0);
  }
}

}  // namespace

void drop(Launch launch, Output x, Dropout dropout) {
  for_each_row(launch, x.rows, x.columns, [=](ThreadGroup group, Index row) {
    group.for_each(x.columns, [=, values = x[row], random = dropout.row(row)](Index i) {
      values[i] *= dropout.factor(random, i);
    });
  });
}

void batch_norm(Launch launch, BatchNorm layer, Output out) {
  if (out.rows == 0) return;
  if (layer.is_training) compute_statistics(launch, layer);
  const Columns means = expand_to_columns(layer, [&](Index c) { return layer.mean[c]; });
  const Columns biases = expand_to_columns(layer, [&](Index c) { return layer.bias[c]; });
  const Columns scales = expand_to_columns(
      layer, [&](Index c) { return layer.weight[c] * get_inverse_std(layer, c); });
  const float *mean = means.data(), *bias = biases.data(), *scale = scales.data();
  const float min_value = layer.has_relu ? 0 : -INFINITY;
  const Index segment_size = layer.channels.rate > 0 ? out.columns / layer.bias.size : out.columns;
  for_each_row(launch, out.rows, out.columns, [&](ThreadGroup group, Index row) {
    const Random random = layer.channels.row(row);
    const float* from = layer.x[row];
    float* to = out[row];
    for (Index first = 0, channel = 0; first < out.columns; first += segment_size) {
      const float factor = layer.channels.factor(random, channel++);
      group.for_each(segment_size, [=](Index j) {
        const Index i = first + j;
        const float value = (from[i] - mean[i]) * scale[i] + bias[i];
        to[i] = (value < min_value ? min_value : value) * factor;  // NaN stays NaN
      });
    }
  });
}

void batch_norm_backward(Launch launch, BatchNorm layer, Input out, Output gradient,
                         Vector<float> d_weight, Vector<float> d_bias) {
  const Input x = layer.x;
  const Columns column_means = expand_to_columns(layer, [&](Index c) { return layer.mean[c]; });
  const float *mean = column_means.data(), keep_scale = 1 / (1 - layer.channels.rate);
  const float min_value = layer.has_relu ? 0 : -INFINITY;
  const auto means =
      compute_channel_means(launch, layer, [&](Index row, float* sums, float* products) {
        ThreadGroup{}.for_each(
            x.columns, [=, gradients = gradient[row], from = x[row], to = out[row]](Index i) {
              const float gradient_value = gradients[i] *= to[i] > min_value ? keep_scale : 0;
              sums[i] += gradient_value;
              products[i] += gradient_value * (from[i] - mean[i]);
            });
      });
  const Index count = x.rows * (x.columns / d_bias.size);
  for (Index c = 0; c < d_bias.size; ++c) {
    d_bias[c] = means[c].first * count;
    d_weight[c] = means[c].second * count * get_inverse_std(layer, c);
  }
  const Columns scales = expand_to_columns(
      layer, [&](Index c) { return layer.weight[c] * get_inverse_std(layer, c); });
  // The gradient through the batch's own mean and variance.
  const Columns shifts =
      expand_to_columns(layer, [&](Index c) { return layer.is_training * means[c].first; });
  const Columns variance_terms = expand_to_columns(layer, [&](Index c) {
    return layer.is_training * means[c].second / (layer.variance[c] + layer.epsilon);
  });
  const float *scale = scales.data(), *shift = shifts.data(),
              *variance_term = variance_terms.data();
  for_each_row(launch, x.rows, x.columns, [=](ThreadGroup group, Index row) {
    group.for_each(x.columns, [=, gradients = gradient[row], from = x[row]](Index i) {
      gradients[i] = (gradients[i] - shift[i] - (from[i] - mean[i]) * variance_term[i]) * scale[i];
    });
  });
}

}  // namespace kgfast
