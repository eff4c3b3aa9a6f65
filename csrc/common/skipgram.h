// Which pairs a sentence trains, and at what weight: the same on both devices.
//
// A block of neighbouring words shares one window radius and one draw of negatives, which turns dot
// products into small matrix products (as in HogBatch). With `reuse` above 1 there are fewer
// negatives than word2vec would draw, and each has a larger weight. The expected gradient is
// word2vec's.
#pragma once

#include "common/alias.h"

namespace kgfast {

constexpr Index kBlockWords = 4;  // the CPU's tiles are written for this number

// Input vectors at the positions `words` are paired with the output vectors of `context` and of
// `draws`.
struct WordBlock {
  Span words, context, draws;
  Index radius;
  float negative_weights[kBlockWords];
};

class Sentence {
 public:
  KG_HOST_DEVICE Sentence(Faults faults, Matrix<const Node> sentences, Index row,
                          SkipgramOptions options)
      : words(sentences[row]),
        rate(options.rate + (options.last_rate - options.rate) * row / sentences.rows),
        faults_(faults),
        options_(options),
        radius_rng_(options.seed, options.first + row, 1),
        noise_rng_(options.seed, options.first + row, 2) {
    for (length_ = sentences.columns; length_ > 0 && words[length_ - 1] == -1;) --length_;
    for (Index i = 0; i < length_; ++i) {
      if (!faults.check_range(words[i], options.noise.size)) length_ = 0;
    }
  }

  KG_HOST_DEVICE bool has_block() const { return position_ < length_ && length_ > 1; }

  KG_HOST_DEVICE WordBlock next_block() {
    WordBlock block{};
    block.words = {position_, min(length_, position_ + kBlockWords)};
    block.radius = 1 + SplitMix64::to_bounded(radius_rng_.next(), options_.window);
    block.context = get_window(block.words, block.radius);
    Index max_count = 0;
    for (Index i = 0; position_ < block.words.end; ++i, ++position_) {
      const Span window = get_window({position_, position_ + 1}, block.radius);
      const Index negative_count = (window.end - window.begin - 1) * options_.negatives;
      block.negative_weights[i] = static_cast<float>(negative_count);
      max_count = max(max_count, negative_count);
    }
    const Index count = ceil_div(max_count, options_.reuse);
    for (float& weight : block.negative_weights) weight /= static_cast<float>(count);
    block.draws = {draw_count_, draw_count_ + count};
    draw_count_ += count;
    return block;
  }

  KG_HOST_DEVICE Node draw_negative(Index draw) const {
    const std::uint64_t bits = noise_rng_.at(draw);
    const Index bucket = SplitMix64::to_bounded(bits, options_.noise.size);
    const Index word =
        follow_alias(options_.noise[bucket], bucket, static_cast<std::uint32_t>(bits));
    return faults_.check_range(word, options_.noise.size) ? static_cast<Node>(word) : 0;
  }

  const Node* words;
  float rate;

 private:
  KG_HOST_DEVICE Span get_window(Span span, Index radius) const {
    return {max<Index>(0, span.begin - radius), min(length_, span.end + radius)};
  }

  Faults faults_;
  SkipgramOptions options_;
  SplitMix64 radius_rng_, noise_rng_;
  Index length_, position_ = 0, draw_count_ = 0;
};

}  // namespace kgfast
