// Cross-entropy of query @ weight.T + bias, with its gradients, a chunk of rows at a time.
//
// Scores are held as [class][row]: the large weight matrix is then the operand that needs no
// packing, and sums over classes run down vector lanes. Threads own classes, so they share no row
// of the weight gradient.
#include <algorithm>
#include <cfloat>
#include <cmath>
#include <vector>

#include "common/row_loss.h"
#include "cpu/buckets.h"
#include "cpu/product.h"
#include "cpu/thread_group.h"

namespace kgfast {
namespace {

constexpr Index kMinRows = 32, kMaxScoreCount = 12 << 20;

struct Problem {
  Launch launch;
  Input query, weight;
  Vector<const float> bias;
  Targets targets;
  RowLosses losses;
  Gradients gradients;
  Sampling sampling;
};

template <class Engine>
class Softmax : Problem {
  static constexpr Index kBlock = Engine::kBlockClasses, kMaxRows = Engine::kBlockQueries;

 public:
  explicit Softmax(const Problem& problem)
      : Problem(problem),
        classes_(weight.rows),
        width_(weight.columns),
        blocks_(ceil_div(classes_, kBlock)),
        parts_(min<Index>(launch.threads, blocks_)),
        state_(parts_) {}

  void run() {
    const Index max_value = max(kMinRows, min(kMaxRows, kMaxScoreCount / classes_ / 32 * 32));
    const Index step =
        round_up(ceil_div(query.rows, ceil_div(query.rows, max_value)), Engine::kColumns);
    if (gradients.weight && !gradients.accumulate) {
      prefer_huge_pages(gradients.weight.data, classes_ * gradients.weight.stride);
    }
    const bool needs_gradient = gradients.query || gradients.weight || gradients.bias;
    for (first_ = 0; first_ < query.rows; first_ += step) {
      start_chunk(min(step, query.rows - first_), needs_gradient);
      parallel_parts(launch, parts_, [&](Index part) { compute_scores(part); });
      parallel_parts(launch, 1, [&](Index) { normalize(); });
      if (!needs_gradient) continue;
      parallel_parts(launch, parts_, [&](Index part) {
        sampling.per_target > 0 ? compute_sampled_gradients(part) : compute_exact_gradients(part);
      });
      if (gradients.query) sum_query_gradients();
    }
  }

 private:
  struct alignas(64) Part {
    Panels<Engine> queries, weights;
    Buffer buffer;
    Output d_query;
    float score_sum[kMaxRows], target_sum[kMaxRows];
  };
  struct Sample {
    Index row, id;
    float gradient;
  };

  Index count_block_classes(Index block) const { return min(kBlock, classes_ - block * kBlock); }
  Input chunk() const { return query.slice(first_, rows_); }
  bool adds_to_weight() const { return gradients.accumulate || first_ > 0; }
  Output scores(Index part, Index block) const {
    return scores_.slice((keeps_scores_ ? block : part) * kBlock, count_block_classes(block));
  }
  float target_gradient(Index row) const {
    return -(1 - targets.smoothing) * targets.weight[first_ + row];
  }

  void start_chunk(Index rows, bool needs_gradient) {
    rows_ = rows;
    lanes_ = round_up(rows, kLanes);
    keeps_scores_ = needs_gradient;
    scores_ = score_buffer_.matrix(keeps_scores_ ? classes_ : parts_ * kBlock, lanes_);
    scale_ = scale_buffer_.matrix(blocks_, lanes_);
    mass_ = mass_buffer_.matrix(blocks_, lanes_);
    std::fill_n(count_, kMaxRows, 0.0f);
    target_buckets_.fill(classes_, kBlock, [&](auto add) {
      for (Index row = 0; row < rows; ++row) {
        count_[row] = 0;
        for (Index i = 0; i < targets.ids.columns; ++i) {
          const Index id = targets.ids[first_ + row][i];
          if (id == targets.ignore_index || !launch.faults.check_range(id, classes_)) continue;
          add(row, id);
          ++count_[row];
        }
      }
    });
  }

  // Leaves exp(score - the block's maximum) in scores_, that maximum in scale_, the sum in mass_.
  void compute_scores(Index part) {
    Part& state = state_[part];
    state.queries.pack({chunk(), true});
    std::fill_n(state.score_sum, lanes_, 0.0f);
    std::fill_n(state.target_sum, lanes_, 0.0f);
    const float no_bias[kBlock] = {};
    const Span span = split_range(blocks_, part, parts_);
    for (Index block = span.begin; block < span.end; ++block) {
      const Output tile = scores(part, block);
      const Index first = block * kBlock;
      const float* offset = bias ? bias.data + first : no_bias;
      state.queries.multiply({weight.slice(first, tile.rows)}, tile, false);
      for (const auto [row, id] : target_buckets_[block]) {
        state.target_sum[row] += tile[id - first][row] + offset[id - first];
      }
      if (targets.sets) mask_non_members(tile, block);
      for (Index lane = 0; lane < lanes_; lane += kLanes) {
        Floats max_value = splat(-FLT_MAX), sum{}, mass{};
        for (Index i = 0; i < tile.rows; ++i) {
          const Floats value = load(tile[i] + lane) + offset[i];
          max_value = max_value > value ? max_value : value;
        }
        for (Index i = 0; i < tile.rows && targets.smoothing != 0; ++i) {
          sum += load(tile[i] + lane) + offset[i];
        }
        for (Index i = 0; i < tile.rows; ++i) {
          const Floats shifted = load(tile[i] + lane) + offset[i] - max_value;
          const Floats value =
              Engine::kValuesPerWord == 1 ? exponential(shifted) : fast_exponential(shifted);
          store(tile[i] + lane, value);
          mass += value;
        }
        store(scale_[block] + lane, max_value);
        store(mass_[block] + lane, mass);
        store(state.score_sum + lane, load(state.score_sum + lane) + sum);
      }
    }
  }

  void mask_non_members(Output tile, Index block) const {
    const Index first = block * kBlock;
    std::vector<float> target_scores;
    for (const auto [row, id] : target_buckets_[block])
      target_scores.push_back(tile[id - first][row]);
    for (Index i = 0; i < tile.rows; ++i) {
      const bool* is_member = targets.members[first + i];
      constexpr float kAdded[] = {-INFINITY, 0};
      for (Index row = 0; row < rows_; ++row)
        tile[i][row] += kAdded[is_member[targets.sets[first_ + row]]];
    }
    auto next = target_scores.begin();
    for (const auto [row, id] : target_buckets_[block]) tile[id - first][row] = *next++;
  }

  // Writes the losses, and turns scale_ into the factor that makes scores_ probabilities.
  void normalize() {
    for (Index lane = 0; lane < lanes_; lane += kLanes) {
      Floats max_value = splat(-FLT_MAX), total{};
      for (Index block = 0; block < blocks_; ++block) {
        const Floats value = load(scale_[block] + lane);
        max_value = max_value > value ? max_value : value;
      }
      for (Index block = 0; block < blocks_; ++block) {
        const Floats scale = exponential(load(scale_[block] + lane) - max_value);
        store(scale_[block] + lane, scale);
        total += scale * load(mass_[block] + lane);
      }
      for (Index block = 0; block < blocks_; ++block) {
        store(scale_[block] + lane, load(scale_[block] + lane) / total);
      }
      for (Index row = lane; row < min(rows_, lane + kLanes); ++row) {
        double score_sum = 0, target_sum = 0;
        for (const Part& part : state_) {
          score_sum += part.score_sum[row];
          target_sum += part.target_sum[row];
        }
        write_row_loss(losses, first_ + row, max_value[row - lane], total[row - lane], count_[row],
                       target_sum, score_sum / classes_, targets.smoothing);
      }
    }
    for (Index row = 0; row < lanes_; ++row) {
      row_weight_[row] = row < rows_ ? count_[row] * targets.weight[first_ + row] : 0;
    }
  }

  void compute_exact_gradients(Index part) {
    Part& state = state_[part];
    if (gradients.weight) state.queries.pack({chunk()});
    if (gradients.query) state.d_query = state.buffer.matrix(rows_, width_);
    const Span span = split_range(blocks_, part, parts_);
    for (Index block = span.begin; block < span.end; ++block) {
      const Output tile = scores(part, block);
      const Index first = block * kBlock;
      const float uniform = targets.smoothing / classes_;
      const float* scale = scale_[block];
      const Index lanes = lanes_;
      for (Index i = 0; i < tile.rows; ++i) {
        Floats sum{};
        for (Index lane = 0; lane < lanes; lane += kLanes) {
          const Floats value =
              (load(tile[i] + lane) * load(scale + lane) - uniform) * load(row_weight_ + lane);
          store(tile[i] + lane, value);
          sum += value;
        }
        if (!gradients.bias) continue;
        gradients.bias[first + i] =
            sum_lanes(sum) + (adds_to_weight() ? gradients.bias[first + i] : 0);
      }
      for (const auto [row, id] : target_buckets_[block]) {
        tile[id - first][row] += target_gradient(row);
        if (gradients.bias) gradients.bias[id] += target_gradient(row);
      }
      const Input d_scores = tile.view().block(0, 0, tile.rows, rows_);
      if (gradients.weight) {
        state.queries.multiply({d_scores}, gradients.weight.slice(first, tile.rows),
                               adds_to_weight());
      }
      if (gradients.query) {
        state.weights.pack({weight.slice(first, tile.rows)});
        state.weights.multiply({d_scores, true}, state.d_query, block > span.begin);
      }
    }
  }

  // Needs the query's and the weight's gradients, and adds to those of the weight and bias.
  void compute_sampled_gradients(Index part) {
    Part& state = state_[part];
    const Output d_query = state.d_query = state.buffer.matrix(rows_, width_);
    std::fill_n(d_query.data, rows_ * d_query.stride, 0.0f);
    std::vector<Random> random;
    for (Index row = 0; row < lanes_; ++row) {
      random.emplace_back(sampling.seed[0], sampling.stream, first_ + row);
    }
    std::vector<Sample> samples;
    const Span span = split_range(blocks_, part, parts_);
    for (Index block = span.begin; block < span.end; ++block) {
      for (Index lane = 0; lane < lanes_; lane += kLanes) {
        Floats start;
        for (int i = 0; i < kLanes; ++i) start[i] = random[lane + i].uniform(block);
        sample_gradients(scores(part, block), block, lane, start, samples);
      }
      for (const auto [row, id] : target_buckets_[block])
        samples.push_back({row, id, target_gradient(row)});
    }
    for (std::size_t i = 0; i < samples.size(); ++i) {
      if (i + 2 < samples.size()) {
        prefetch(weight[samples[i + 2].id], width_);
        prefetch(gradients.weight[samples[i + 2].id], width_);
      }
      const auto [row, id, gradient] = samples[i];
      const float *from_weight = weight[id], *from_query = query[first_ + row];
      float *to_query = d_query[row], *to_weight = gradients.weight[id];
      const Floats scale = splat(gradient);
      for_each_vector(width_, [=](Index j, Index n) {
        store(to_query + j, load(to_query + j, n) + scale * load(from_weight + j, n), n);
        store(to_weight + j, load(to_weight + j, n) + scale * load(from_query + j, n), n);
      });
      if (gradients.bias) gradients.bias[id] += gradient;
    }
  }

  // Systematic sampling: an entry g is kept with probability min(1, rate * |g|) and divided by it.
  void sample_gradients(Output tile, Index block, Index lane, Floats position,
                        std::vector<Sample>& samples) {
    const Floats rate = load(count_ + lane) * sampling.per_target, one = splat(1);
    const Floats scale = load(scale_[block] + lane) * rate;
    const Floats uniform = rate * (targets.smoothing / classes_);
    const Floats total_probability = load(mass_[block] + lane) * scale + uniform * float(tile.rows);
    if (compare_ge(position + total_probability, one) == 0) return;
    // A class is drawn where the position crosses an integer. That branch is unpredictable, so
    // those classes are first listed without a branch.
    const unsigned valid_lanes = (1u << min<Index>(kLanes, rows_ - lane)) - 1;
    unsigned hit_list[kBlock], count = 0;
    for (Index i = 0; i < tile.rows; ++i) {
      const Floats probability = absolute(load(tile[i] + lane) * scale - uniform);
      const Floats next =
          __builtin_convertvector(__builtin_convertvector(position, Ints) + 1, Floats);
      position += probability < one ? probability : one;
      const unsigned hits = compare_ge(position, next) & valid_lanes;
      hit_list[count] = i << 16 | hits;
      count += hits != 0;
    }
    for (unsigned n = 0; n < count; ++n) {
      const Index i = hit_list[n] >> 16;
      for_each_lane(hit_list[n] & 0xFFFF, [&](int hit) {
        const float value = tile[i][lane + hit] * scale[hit] - uniform[hit];
        const float divisor = min(max(std::fabs(value), FLT_MIN), 1.0f) * rate[hit];
        samples.push_back(
            {lane + hit, block * kBlock + i, value / divisor * row_weight_[lane + hit]});
      });
    }
  }

  void sum_query_gradients() {
    for_each_row(launch, rows_, width_ * parts_, [&](ThreadGroup, Index row) {
      float* to = gradients.query[first_ + row];
      std::fill_n(to, width_, 0.0f);
      for (const Part& part : state_) add_scaled(to, part.d_query[row], 1, width_);
    });
  }

  const Index classes_, width_, blocks_, parts_;
  std::vector<Part> state_;
  Index first_ = 0, rows_ = 0, lanes_ = 0;
  bool keeps_scores_ = false;
  Buffer score_buffer_, scale_buffer_, mass_buffer_;
  Output scores_, scale_, mass_;
  Buckets target_buckets_;
  float count_[kMaxRows], row_weight_[kMaxRows];
};

}  // namespace

void softmax_loss(Launch launch, Input query, Input weight, Vector<const float> bias,
                  Targets targets, RowLosses losses, Gradients gradients, Sampling sampling,
                  bool fast) {
  for (Index row = 0; row < targets.sets.size; ++row) {
    if (!launch.faults.check_range(targets.sets[row], targets.members.columns)) return;
  }
  if (query.rows == 0) return;
  const Problem problem{launch, query, weight, bias, targets, losses, gradients, sampling};
  if (fast && sampling.per_target > 0 && query.columns <= 1 << 17) {  // or sums of bytes overflow
    return Softmax<LowPrecisionEngine>(problem).run();
  }
  fast ? Softmax<FastEngine>(problem).run() : Softmax<Float32>(problem).run();
}

}  // namespace kgfast
