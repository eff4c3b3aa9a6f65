#include "common/skipgram.h"
#include "cuda/thread_group.h"

namespace kgfast {

// Trains one output row against a block's words. `output_position` is its position, or -1 for a
// negative.
KG_DEVICE inline void train_output(const Sentence& sentence, const WordBlock& block, Output inputs,
                                   float* output, Index output_position) {
  float* rows[kBlockWords];
  bool is_pair[kBlockWords];
  for (Index word = 0; word < kBlockWords; ++word) {
    const Index position = block.words.begin + word,
                distance = max(output_position - position, position - output_position);
    is_pair[word] = position < block.words.end &&
                    (output_position < 0 || (distance > 0 && distance <= block.radius));
    rows[word] = inputs[sentence.words[min(position, block.words.end - 1)]];
  }
  // Every word's row is read, pair or not, so that no branch serializes the loads.
  float steps[kBlockWords] = {};
  for (Index i = get_lane_id(); i < inputs.columns; i += kWarpSize) {
    const float value = load_from_l2(output + i);
    for (Index word = 0; word < kBlockWords; ++word)
      steps[word] += load_from_l2(rows[word] + i) * value;
  }
  for (Index word = 0; word < kBlockWords; ++word) {
    const float probability = 1 / (1 + fast_exp(-reduce_warp_sum(steps[word])));
    const float gradient_value =
        output_position < 0 ? -block.negative_weights[word] * probability : 1 - probability;
    steps[word] = is_pair[word] ? sentence.rate * gradient_value : 0;
  }
  for (Index i = get_lane_id(); i < inputs.columns; i += kWarpSize) {
    const float old_value = load_from_l2(output + i);
    float output_update = 0;
    for (Index word = 0; word < kBlockWords; ++word)
      output_update += steps[word] * load_from_l2(rows[word] + i);
    for (Index word = 0; word < kBlockWords; ++word) {
      if (is_pair[word]) atomic_add(rows[word] + i, steps[word] * old_value);
    }
    atomic_add(output + i, output_update);
  }
}

// Several warps process a sentence's output rows round robin. Updates are atomic, so none is lost,
// but each reads slightly stale rows. Too many concurrent sentences would overshoot on a frequent
// word, so their number scales with the vocabulary.
void skipgram(Launch launch, Matrix<const Node> sentences, SkipgramOptions options, Output inputs,
              Output outputs) {
  constexpr int kWarpsPerSentence = 8;
  const Faults faults = launch.faults;
  const Index concurrent_count = min(sentences.rows, min<Index>(8192, ceil_div(inputs.rows, 16)));
  launch_warps(launch, concurrent_count * kWarpsPerSentence, [=] KG_DEVICE(Index warp) {
    for (Index row = warp / kWarpsPerSentence; row < sentences.rows; row += concurrent_count) {
      Sentence sentence(faults, sentences, row, options);
      for (Index output_index = warp % kWarpsPerSentence; sentence.has_block();) {
        const WordBlock block = sentence.next_block();
        const Index context_count = block.context.end - block.context.begin;
        const Index count = context_count + block.draws.end - block.draws.begin;
        for (; output_index < count; output_index += kWarpsPerSentence) {
          const Index output_position =
              output_index < context_count ? block.context.begin + output_index : -1;
          const Node word =
              output_position < 0
                  ? sentence.draw_negative(block.draws.begin + output_index - context_count)
                  : sentence.words[output_position];
          train_output(sentence, block, inputs, outputs[word], output_position);
        }
        output_index -= count;
      }
    }
  });
}

}  // namespace kgfast
