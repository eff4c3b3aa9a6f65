// Threads share the tables without locks (Hogwild), as word2vec's do.
#include "common/skipgram.h"

#include <vector>

#include "cpu/memory.h"
#include "cpu/thread_group.h"

namespace kgfast {
namespace {

// Output rows that see the same input vectors before these are updated.
constexpr Index kGroup = 16;
// Rows that are listed together, so that the cache misses of drawing negatives overlap.
constexpr std::size_t kMaxListedRows = 1024;

class Trainer {
 public:
  Trainer(Output inputs, Output outputs) : inputs_(inputs), outputs_(outputs) {
    zero_row_ = scratch_.reserve(inputs.columns);
    std::memset(zero_row_, 0, inputs.columns * sizeof(float));
  }

  // Lists the sentence's rows, and trains whenever the list is full.
  void add(Sentence sentence) {
    while (sentence.has_block()) {
      const WordBlock block = sentence.next_block();
      const Index first = rows_.size();
      for (Index i = block.words.begin; i < block.words.begin + kBlockWords; ++i) {
        rows_.push_back(i < block.words.end ? inputs_[sentence.words[i]] : zero_row_);
      }
      for (Index i = block.context.begin; i < block.context.end; ++i) {
        rows_.push_back(outputs_[sentence.words[i]]);
      }
      for (Index i = block.draws.begin; i < block.draws.end; ++i) {
        rows_.push_back(outputs_[sentence.draw_negative(i)]);
      }
      jobs_.push_back({block, sentence.rate, first, Index(rows_.size()) - first - kBlockWords});
      if (rows_.size() > kMaxListedRows) flush();
    }
  }

  void flush() {
    for (const Job& job : jobs_) train(job);
    jobs_.clear();
    rows_.clear();
  }

 private:
  // rows_ holds its inputs from `first` on, and then its outputs.
  struct Job {
    WordBlock block;
    float rate;
    Index first, outputs;
  };

  // Each group has both context words and negatives, whose gradients have opposite signs.
  void train(const Job& job) const {
    float* const* inputs = &rows_[job.first];
    Index fetched = job.first + kBlockWords + job.outputs;
    const auto prefetch_rows = [&](Index count) {
      for (const Index end = min<Index>(fetched + count, rows_.size()); fetched < end; ++fetched) {
        for (Index i = 0; i < inputs_.columns; i += 16) prefetch_write(rows_[fetched] + i);
      }
    };
    prefetch_rows(kBlockWords);
    const Index contexts = job.block.context.end - job.block.context.begin;
    const Index groups = ceil_div(job.outputs, kGroup - 2);
    for (Index group = 0; group < groups; ++group) {
      const Span positives = split_range(contexts, group, groups),
                 negatives = split_range(job.outputs - contexts, group, groups);
      float* outputs[kGroup + 1];
      Index count = 0;
      for (Index i = positives.begin; i < positives.end; ++i)
        outputs[count++] = inputs[kBlockWords + i];
      for (Index i = negatives.begin; i < negatives.end; ++i)
        outputs[count++] = inputs[kBlockWords + contexts + i];
      outputs[count] = zero_row_;  // `score` reads rows in twos
      alignas(64) float steps[kGroup * kBlockWords];
      for (Index row = 0; row < count; row += 2) {
        prefetch_rows(2);
        score(inputs, outputs + row, steps + row * kBlockWords);
      }
      convert_to_steps(job, positives, count, steps);
      update(inputs, outputs, count, steps);
    }
  }

  void score(float* const* inputs, float* const* two_outputs, float* scores) const {
    Floats first[kBlockWords] = {}, second[kBlockWords] = {};
    for_each_vector(inputs_.columns, [&](Index i, Index count) {
      const Floats a = load(two_outputs[0] + i, count), b = load(two_outputs[1] + i, count);
#pragma GCC unroll 4
      for (int word = 0; word < kBlockWords; ++word) {
        const Floats x = load(inputs[word] + i, count);
        first[word] += x * a;
        second[word] += x * b;
      }
    });
    sum_lanes_of_four(first[0], first[1], first[2], first[3], scores);
    sum_lanes_of_four(second[0], second[1], second[2], second[3], scores + kBlockWords);
  }

  static void convert_to_steps(const Job& job, Span positives, Index count, float* scores) {
    const WordBlock& block = job.block;
    const int contexts = positives.end, radius = block.radius;
    const int block_offset = block.words.begin - block.context.begin;
    const Ints word = get_lane_ids() & 3;
    const Ints is_word = word < static_cast<int>(block.words.end - block.words.begin);
    Floats weights;
    for (int lane = 0; lane < kLanes; ++lane) weights[lane] = block.negative_weights[lane & 3];
    for (Index i = 0; i < count * kBlockWords; i += kLanes) {
      const Ints row =
          static_cast<int>(positives.begin) + ((get_lane_ids() + static_cast<int>(i)) >> 2);
      const Ints distance = row - block_offset - word;
      const Ints is_pair = is_word & (distance != 0) & (distance <= radius) & (distance >= -radius);
      const Floats probability = sigmoid(load(scores + i, count * kBlockWords - i));
      const Floats positive_gradient = is_pair ? 1 - probability : Floats{};
      store(scores + i, job.rate * (row < contexts ? positive_gradient : -weights * probability));
    }
  }

  void update(float* const* inputs, float* const* outputs, Index rows, const float* steps) const {
    for_each_vector(inputs_.columns, [=](Index i, Index count) {
      Floats x[kBlockWords], input_updates[kBlockWords] = {};
      for (int word = 0; word < kBlockWords; ++word) x[word] = load(inputs[word] + i, count);
      const auto train_row = [&](Index row, float* output) {
        const Floats before = load(output, count);
        Floats after = before;
#pragma GCC unroll 4
        for (int word = 0; word < kBlockWords; ++word) {
          const Floats step = splat(steps[row * kBlockWords + word]);
          input_updates[word] += step * before;
          after += step * x[word];
        }
        store(output, after, count);
      };
      // Addresses come first: some machines let no load pass a store whose address is not known.
      Index row = 0;
      for (; row + 4 <= rows; row += 4) {
        float* const four[] = {outputs[row], outputs[row + 1], outputs[row + 2], outputs[row + 3]};
#pragma GCC unroll 4
        for (int j = 0; j < 4; ++j) train_row(row + j, four[j] + i);
      }
      for (; row < rows; ++row) train_row(row, outputs[row] + i);
      // Read again, since a block may hold a word twice.
      for (int word = 0; word < kBlockWords; ++word) {
        store(inputs[word] + i, load(inputs[word] + i, count) + input_updates[word], count);
      }
    });
  }

  Output inputs_, outputs_;
  Buffer scratch_;
  float* zero_row_;  // zeros, padding for the words that a last block lacks
  std::vector<float*> rows_;
  std::vector<Job> jobs_;
};

}  // namespace

void skipgram(Launch launch, Matrix<const Node> sentences, SkipgramOptions options, Output inputs,
              Output outputs) {
  // In a small vocabulary, threads would only take the same few rows from each other's caches.
  launch.threads = static_cast<int>(min<Index>(launch.threads, ceil_div(inputs.rows, 512)));
  parallel_chunks(launch, sentences.rows, ceil_div(2048, sentences.columns), [&](Span rows) {
    Trainer trainer(inputs, outputs);
    for (Index row = rows.begin; row < rows.end; ++row) {
      trainer.add(Sentence(launch.faults, sentences, row, options));
    }
    trainer.flush();
  });
}

}  // namespace kgfast
