// The row weights, reduction and gradient scaling of linear_cross_entropy. Included like layers.h.
#pragma once

#include "common/kernels.h"

namespace kgfast {

KG_DEVICE inline Index count_targets(ThreadGroup group, Ids targets, Index ignore_index) {
  return group.sum<int>(targets.size, [=](Index i) { return targets[i] != ignore_index; });
}

void prepare_row_weights(Launch launch, Ids targets, Index ignore_index, Index class_count,
                         bool is_mean, Vector<float> row_weights) {
  const Faults faults = launch.faults;
  for_each_item(launch, targets.size, [=] KG_DEVICE(Index i) {
    if (targets[i] != ignore_index) faults.check_range(targets[i], class_count);
  });
  for_each_row(launch, 1, 1, [=] KG_DEVICE(ThreadGroup group, Index) {
    const Index divisor = is_mean ? count_targets(group, targets, ignore_index) : 1;
    const float weight = 1.0f / max<Index>(divisor, 1);
    group.for_each(row_weights.size, [=](Index i) { row_weights[i] = weight; });
  });
}

void reduce_losses(Launch launch, Vector<const float> losses, Ids targets, Index ignore_index,
                   bool is_mean, Vector<float> result) {
  for_each_row(launch, 1, 1, [=] KG_DEVICE(ThreadGroup group, Index) {
    const float total = group.sum<float>(losses.size, [=](Index i) { return losses[i]; });
    const Index divisor = is_mean ? count_targets(group, targets, ignore_index) : 1;
    if (group.is_leader())
      result[0] = total / divisor;  // the mean of no targets is NaN, as in torch
  });
}

void scale_unless_one(Launch launch, Vector<float> values, Vector<const float> factor) {
  constexpr Index kMaxGroupCount = 1024;  // few enough that a factor of 1 costs almost nothing
  const Index group_count = min(kMaxGroupCount, ceil_div(values.size, kChunkSize));
  const Index length = ceil_div(values.size, max<Index>(group_count, 1));
  for_each_row(launch, group_count, length, [=] KG_DEVICE(ThreadGroup group, Index part) {
    const float scale = factor[0];
    if (scale == 1) return;
    const Index first = part * length;
    group.for_each(min(length, values.size - first), [=](Index i) { values[first + i] *= scale; });
  });
}

}  // namespace kgfast
