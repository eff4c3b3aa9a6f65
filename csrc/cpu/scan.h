// Scores every candidate for every query by a fast engine, and passes each block of scores to a
// handler with a bound on their error. The handler rescores in float32 every candidate that the
// bound cannot decide.
#pragma once

#include <cmath>
#include <vector>

#include "cpu/buckets.h"
#include "cpu/product.h"
#include "cpu/thread_group.h"

namespace kgfast {

// Screened scores of the candidates from `first` on. NaN marks one that is filtered out.
struct ScoreBlock {
  const float* products;
  const float* offsets;
  Index first, size;
  float error;  // 0 only for a whole row of the float32 scores themselves

  Floats scores(Index i) const { return load(products + i) + load(offsets + i); }
  // A screened score further than this from `score` lies on the same side as its float32 score.
  float margin(float score) const { return error ? error + 0x1p-21f * std::fabs(score) : 0; }
};

class ScoreScanner {
 public:
  ScoreScanner(Launch launch, Input query, Input candidates, bool manhattan, Filter filter)
      : launch_(launch),
        query_(query),
        candidates_(candidates),
        manhattan_(manhattan),
        filter_(filter) {}

  Index candidates() const { return candidates_ ? candidates_.rows : query_.columns; }

  float compute_exact_score(Index row, Index id) const {
    return filter_.bias ? compute_raw_score(row, id) + filter_.bias[id]
                        : compute_raw_score(row, id);
  }

  // create_handler(rows) returns the handler for a span of queries: it has visit(row, block) and
  // finish().
  template <class HandlerFactory>
  void run(HandlerFactory create_handler) const {
    if (query_.rows == 0) return;
    std::vector<float> offsets(round_up(candidates(), kLanes), NAN);
    for (Index id = 0; id < candidates(); ++id) {
      const float bias = filter_.bias ? filter_.bias[id] : 0;
      require_below(bias, 1e38f);
      if (!filter_.allowed || filter_.allowed[id]) offsets[id] = bias;
    }
    if (!candidates_) return scan_precomputed(offsets.data(), create_handler);
    if (query_.rows < 8) return score_directly(offsets.data(), create_handler);
    const std::vector<float> query_norms = compute_norms(query_),
                             candidate_norms = compute_norms(candidates_);
    if (launch_.faults.any()) return;
    for (Index id = 0; id < candidates() && manhattan_; ++id)
      offsets[id] -= sum_row(candidates_, id);
    // Each span packs all the candidates, so spans are long.
    const Index spans = min(query_.rows, round_up(ceil_div(query_.rows, 2048), launch_.threads));
    parallel_parts(launch_, spans, [&](Index part) {
      const Span rows = split_range(query_.rows, part, spans);
      auto handler = create_handler(rows);
      const auto scan_with = manhattan_ ? &ScoreScanner::scan<Minima, decltype(handler)>
                                        : &ScoreScanner::scan<FastEngine, decltype(handler)>;
      (this->*scan_with)(rows, query_norms.data(), candidate_norms.data(), offsets.data(), handler);
      handler.finish();
    });
  }

 private:
  float compute_raw_score(Index row, Index id) const {
    if (!candidates_) return query_[row][id];
    if (manhattan_) return -manhattan_distance(query_[row], candidates_[id], query_.columns);
    return dot(query_[row], candidates_[id], query_.columns);
  }

  static float sum_row(Input vectors, Index row) {
    return ThreadGroup{}.sum<float>(vectors.columns, [=](Index i) { return vectors[row][i]; });
  }

  // The limits keep every score finite.
  void require_below(float value, float limit) const {
    if (!(std::fabs(value) < limit)) launch_.faults.record(Faults::kNotFinite);
  }

  std::vector<float> compute_norms(Input vectors) const {
    std::vector<float> result(vectors.rows);
    for_each_row(launch_, vectors.rows, vectors.columns, [&](ThreadGroup, Index row) {
      result[row] = norm_from_squares(dot(vectors[row], vectors[row], vectors.columns));
      require_below(result[row], 1e19f);
    });
    return result;
  }

  template <class Visit>
  void for_each_known(Span rows, Visit visit) const {
    const Ragged known = filter_.known;
    for (Index row = rows.begin; row < rows.end && known.offsets; ++row) {
      const Span span = launch_.faults.span(known.offsets, row, known.ids.size);
      for (Index i = span.begin; i < span.end; ++i) {
        if (launch_.faults.check_range(known.ids[i], candidates())) visit(row, known.ids[i]);
      }
    }
  }

  template <class HandlerFactory>
  void scan_precomputed(const float* offsets, HandlerFactory create_handler) const {
    const Index count = candidates();
    parallel_chunks(launch_, query_.rows, ceil_div(1 << 18, count), [&](Span rows) {
      std::vector<float> copy(round_up(count, kLanes));
      auto handler = create_handler(rows);
      for (Index row = rows.begin; row < rows.end; ++row) {
        Ints are_finite = ~Ints{};
        for_each_vector(count, [&](Index i, Index size) {
          const Floats scores = load(query_[row] + i, size);
          are_finite &= absolute(scores) < 1e38f;
          store(&copy[i], scores);
        });
        if (sum_lanes(are_finite) != -kLanes) launch_.faults.record(Faults::kNotFinite);
        for_each_known({row, row + 1}, [&](Index, Index id) { copy[id] = NAN; });
        handler.visit(row, ScoreBlock{copy.data(), offsets, 0, count, 0});
      }
      handler.finish();
    });
  }

  // For a few queries, packing the candidates would cost more than scoring them.
  template <class HandlerFactory>
  void score_directly(const float* offsets, HandlerFactory create_handler) const {
    const Index count = candidates(), depth = query_.columns;
    const Span rows{0, query_.rows};
    std::vector<float> storage(rows.end * round_up(count, kLanes));
    const Output products{storage.data(), rows.end, count, round_up(count, kLanes)};
    constexpr Index kColumns = 64;
    for_each_row(launch_, ceil_div(count, kColumns), kColumns * rows.end * depth,
                 [&](ThreadGroup, Index block) {
                   for (Index row = 0; row < rows.end; ++row) {
                     for (Index id = block * kColumns; id < min(count, (block + 1) * kColumns);
                          ++id) {
                       products[row][id] = compute_raw_score(row, id);
                       require_below(products[row][id], 1e38f);
                     }
                   }
                 });
    for_each_known(rows, [&](Index row, Index id) { products[row][id] = NAN; });
    parallel_parts(launch_, rows.end, [&](Index row) {
      auto handler = create_handler(Span{row, row + 1});
      handler.visit(row, ScoreBlock{products[row], offsets, 0, count, 0});
      handler.finish();
    });
  }

  template <class Engine, class Handler>
  void scan(Span rows, const float* query_norms, const float* candidate_norms, const float* offsets,
            Handler& handler) const {
    const Index depth = query_.columns, count = candidates_.rows;
    const Index step = min<Index>(Panels<Engine>::get_cache_columns(depth), 1024);
    const float error = FastEngine::error(depth) + 0x1p-22f * (depth + 4);
    Buckets known;
    known.fill(count, step, [&](auto add) { for_each_known(rows, add); });
    Panels<Engine> panels;
    Buffer buffer;
    constexpr Index kHeight = round_up(24, Engine::kRows);
    for (Index first = 0; first < count; first += step) {
      launch_.check_interrupt();
      const Index size = min(step, count - first);
      panels.pack({candidates_.slice(first, size), true});
      float max_norm = 0;
      for (Index i = 0; i < size; ++i) max_norm = max(max_norm, candidate_norms[first + i]);
      auto [entry, last] = known[first / step];
      for (Index first_row = rows.begin; first_row < rows.end; first_row += kHeight) {
        const Output tile =
            buffer.matrix(min(kHeight, rows.end - first_row), round_up(size, kLanes));
        panels.multiply({query_.slice(first_row, tile.rows)}, tile, false);
        for (; entry != last && entry->row < first_row + tile.rows; ++entry) {
          tile[entry->row - first_row][entry->id - first] = NAN;
        }
        for (Index row = first_row; row < first_row + tile.rows; ++row) {
          float bound = error * query_norms[row] * max_norm;
          if constexpr (std::is_same_v<Engine, Minima>) {
            const float query_sum = sum_row(query_, row);
            ThreadGroup{}.for_each(size, [=](Index i) { tile[row - first_row][i] -= query_sum; });
            // Sums of `depth` terms, whose magnitudes add up to at most sqrt(depth) times the L2
            // norms.
            bound =
                0x1p-22f * (depth + 4) * std::sqrt(float(depth)) * (query_norms[row] + max_norm);
          }
          handler.visit(row,
                        ScoreBlock{tile[row - first_row], offsets + first, first, size, bound});
        }
      }
    }
  }

  Launch launch_;
  Input query_, candidates_;
  bool manhattan_;
  Filter filter_;
};

}  // namespace kgfast
