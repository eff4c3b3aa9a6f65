#include <cfloat>

#include "common/row_loss.h"
#include "cuda/packs.h"

namespace kgfast {

template <class Score>
void softmax_rows(Launch launch, Matrix<Score> scores, Vector<const float> bias, Targets targets,
                  RowLosses losses, Output target_gradients) {
  const Faults faults = launch.faults;
  const Index classes = scores.columns;
  for_each_row(launch, scores.rows, classes, [=] KG_DEVICE(ThreadGroup group, Index row) {
    Score* values = scores[row];
    const Index* ids = targets.ids[row];
    const Index slot_count = targets.ids.columns;
    const auto score = [=](Index i) { return to_float(values[i]) + (bias ? bias[i] : 0); };
    const auto is_target = [=](Index i) {
      return ids[i] != targets.ignore_index && faults.check_range(ids[i], classes);
    };

    float thread_max = -FLT_MAX, thread_exp_sum = 0, thread_sum = 0;
    for_each_pack(group, {0, classes}, [&](Index first) {
      const Pack<float> pack = load_biased(values, bias, first, classes, -INFINITY);
      const float previous_max = thread_max;
      for (const float value : pack.at) thread_max = fmaxf(thread_max, value);
      thread_exp_sum *= fast_exp(previous_max - thread_max);
      for (const float value : pack.at) thread_exp_sum += fast_exp(value - thread_max);
      if (targets.smoothing == 0) return;
      for (int i = 0; i < kPack; ++i) thread_sum += first + i < classes ? pack.at[i] : 0;
    });
    const float max_score = group.reduce_max(thread_max);
    const float exp_sum = group.reduce_sum(thread_exp_sum * fast_exp(thread_max - max_score));
    const float score_sum = targets.smoothing > 0 ? group.reduce_sum(thread_sum) : 0.0f;
    const float count = group.sum<float>(slot_count, is_target);
    const float weight = targets.weight[row], scale = weight * count / exp_sum;
    const float uniform = weight * count * targets.smoothing / classes;
    const auto get_gradient = [=](float value) {
      return fast_exp(value - max_score) * scale - uniform;
    };

    // A target's gradient is a small difference, so it is completed before it is rounded to a
    // Score. This sum's barrier also ends all reading of other threads' scores.
    const float target_sum = group.sum<float>(slot_count, [=](Index i) {
      if (!is_target(i)) return 0.0f;
      int multiplicity = 0;
      for (Index other = 0; other < slot_count; ++other) multiplicity += ids[other] == ids[i];
      const float target_score = score(ids[i]);
      if (target_gradients)
        target_gradients[row][i] =
            get_gradient(target_score) - multiplicity * (1 - targets.smoothing) * weight;
      return target_score;
    });
    if (group.is_leader()) {
      write_row_loss(losses, row, max_score, exp_sum, count, target_sum, score_sum / classes,
                     targets.smoothing);
    }
    if (!target_gradients) return;

    for_each_pack(group, {0, classes}, [=](Index first) {
      Pack<float> pack = load_biased(values, bias, first, classes, -INFINITY);
      for (float& value : pack.at) value = get_gradient(value);
      store_pack(values, first, classes, pack);
    });
    group.sync();
    group.for_each(slot_count, [=](Index i) {
      if (is_target(i)) store_rounded(values[ids[i]], target_gradients[row][i]);
    });
  });
}

void softmax_float32(Launch launch, Output scores, Vector<const float> bias, Targets targets,
                     RowLosses losses, Output target_gradients) {
  softmax_rows(launch, scores, bias, targets, losses, target_gradients);
}

void softmax_bfloat16(Launch launch, Matrix<Bfloat16> scores, Vector<const float> bias,
                      Targets targets, RowLosses losses, Output target_gradients) {
  softmax_rows(launch, scores, bias, targets, losses, target_gradients);
}

}  // namespace kgfast
