// A row's cross-entropy from its sums.
#pragma once

#include <cmath>

#include "common/kernels.h"

namespace kgfast {

// `exp_sum` is the sum of exp(score - max_score). Doubles limit cancellation between large sums.
KG_HOST_DEVICE inline void write_row_loss(RowLosses losses, Index row, float max_score,
                                          float exp_sum, float target_count, double target_sum,
                                          double mean_score, float smoothing) {
  const double log_sum_exp = static_cast<double>(max_score) + logf(exp_sum);
  double loss = (1.0 - smoothing) * (target_count * log_sum_exp - target_sum);
  // Without smoothing, a class masked by a score of -inf must not reach the loss.
  if (smoothing > 0) loss += smoothing * target_count * (log_sum_exp - mean_score);
  losses.loss[row] = target_count > 0 ? static_cast<float>(loss) : 0.0f;
  losses.log_sum_exp[row] = static_cast<float>(log_sum_exp);
}

}  // namespace kgfast
