// Random walk with restart by block Gauss-Seidel sweeps, with one seed set in each vector lane.
//
// The sweeps solve x = (1 - c) P'x + s(x) u, where s(x) is all the mass that restarts or reaches a
// dangling node, and x is scaled to sum to 1 at the end. With a fixed right-hand side instead, a
// wrong total would be the slowest error to decay. After a sweep the residual is no larger than the
// L1 change, so the L1 error is at most that change over c.
//
// A block reads the scores as they were before it, so threads do not race.
#include <vector>

#include "cpu/edges.h"
#include "cpu/memory.h"
#include "cpu/top_k_heap.h"

namespace kgfast {
namespace {

constexpr Index kBlocks = 16;
// Float32 sums of more terms than this would lose precision at a hub.
constexpr Index kMaxSumLength = 512;
// A change this small may be rounding alone.
constexpr double kRounding = 1e-7;

// A node's scores: one float, or a cache line of them.
template <class Part, int kParts>
struct ScoreVector {
  static constexpr int kWidth = kParts * sizeof(Part) / sizeof(float);
  Part parts[kParts];

  float& operator[](Index lane) { return reinterpret_cast<float*>(parts)[lane]; }
  friend ScoreVector operator+(ScoreVector a, const ScoreVector& b) {
    return a.add_terms([&](int i) { return b.parts[i]; });
  }
  friend ScoreVector operator-(ScoreVector a, const ScoreVector& b) { return a + b * -1.0f; }
  friend ScoreVector operator*(ScoreVector a, float factor) {
    for (Part& part : a.parts) part *= factor;
    return a;
  }
  ScoreVector magnitude() const {
    return ScoreVector{}.add_terms([&](int i) { return absolute(parts[i]); });
  }

 private:
  template <class Term>
  ScoreVector add_terms(Term term) {
    for (int i = 0; i < kParts; ++i) parts[i] += term(i);
    return *this;
  }
};

// kExceedsCache enables prefetching, for scores that the caches cannot hold.
template <class ScoreVector, bool kWeighted, bool kExceedsCache>
class Solver {
  static constexpr int kWidth = ScoreVector::kWidth;

 public:
  Solver(Launch launch, TransposedGraph graph, Seeds seeds, int threads)
      : launch_(launch),
        graph_(graph),
        seeds_(seeds),
        damping_(static_cast<float>(1 - seeds.restart)),
        threads_(threads),
        totals_(threads) {
    const Index nodes = graph.edges.nodes(), piece_count = kBlocks * threads;
    for (Index i = 0; i < piece_count; ++i)
      boundaries_.push_back(split_rows(graph.edges.offsets, i, piece_count).begin);
    boundaries_.push_back(nodes);
    Index max_block_rows = 0;
    for (Index i = 0; i < piece_count; i += threads)
      max_block_rows = max(max_block_rows, boundaries_[i + threads] - boundaries_[i]);
    messages_ = reinterpret_cast<ScoreVector*>(storage_.reserve((nodes + max_block_rows) * kWidth));
    block_scores_ = messages_ + nodes;
  }

  void solve(Span sets, RwrOutputs outputs) {
    sort_seeds(sets);
    parallel_parts(launch_, threads_, [&](Index part) {
      const Span rows = split_range(graph_.edges.nodes(), part, threads_);
      std::fill(messages_ + rows.begin, messages_ + rows.end, ScoreVector{});
    });
    const double restart = 1 - double{damping_},
                 threshold = max(kRounding, restart * seeds_.tolerance);
    Totals totals{};
    ScoreVector restart_mass{};
    for (int lane = 0; lane < kWidth; ++lane) restart_mass[lane] = 1;
    // Each sweep shrinks the residual by 1 - c or more, which ends the loop if rounding does not.
    for (double error_bound = 2, max_change = INFINITY; min(error_bound, max_change) > threshold;
         error_bound *= damping_) {
      launch_.check_interrupt();
      totals = sweep(restart_mass);
      max_change = 0;
      for (Index lane = 0; lane < sets.end - sets.begin; ++lane) {
        const double change = totals.change[lane] / totals.mass[lane];
        max_change = max(max_change, change);
        restart_mass[lane] = restart * totals.mass[lane] + damping_ * totals.dangling_mass[lane];
        outputs.errors[sets.begin + lane] = max(change, kRounding) / restart;
      }
    }
    ScoreVector scale{};
    for (Index lane = 0; lane < sets.end - sets.begin; ++lane) scale[lane] = 1 / totals.mass[lane];
    outputs.keys ? write_top_k(sets, scale, outputs) : write_all(sets, scale, outputs.scores);
  }

 private:
  struct Seed {
    Node row, lane;
    float weight;
  };
  struct alignas(64) Totals {
    double mass[kWidth], dangling_mass[kWidth], change[kWidth];
  };

  void sort_seeds(Span sets) {
    sorted_seeds_.clear();
    for (Index set = sets.begin; set < sets.end; ++set) {
      const Span span = launch_.faults.span(seeds_.sets.offsets, set, seeds_.weights.size);
      for (Index i = span.begin; i < span.end; ++i) {
        const Index node = seeds_.sets.ids[i], nodes = graph_.edges.nodes();
        if (launch_.faults.check_range(node, nodes) &&
            launch_.faults.check_range(graph_.node_rows[node], nodes)) {
          sorted_seeds_.push_back(
              {graph_.node_rows[node], Node(set - sets.begin), seeds_.weights[i]});
        }
      }
    }
    std::sort(sorted_seeds_.begin(), sorted_seeds_.end(),
              [](Seed a, Seed b) { return a.row < b.row; });
  }

  Totals sweep(ScoreVector restart_mass) {
    std::fill(totals_.begin(), totals_.end(), Totals{});
    run_parallel_region(threads_ > 1 ? launch_.threads : 1, [&] {
      [[maybe_unused]] const FlushDenormals flush;
      // Mass flows towards the hubs, so they come last.
      for (Index block = kBlocks - 1; block >= 0; --block) {
        const Index* boundaries = &boundaries_[block * threads_];
        for_each_assigned_part(threads_, [&](Index part) {
          gather({boundaries[part], boundaries[part + 1]},
                 block_scores_ + (boundaries[part] - boundaries[0]), restart_mass);
        });
        wait_at_barrier();
        for_each_assigned_part(threads_, [&](Index part) {
          const ScoreVector* scores = block_scores_ + (boundaries[part] - boundaries[0]);
          if constexpr (kWidth == 1) {
            commit_single_set({boundaries[part], boundaries[part + 1]}, scores, totals_[part]);
          } else {
            commit({boundaries[part], boundaries[part + 1]}, scores, totals_[part]);
          }
        });
        wait_at_barrier();
      }
    });
    Totals all{};
    for (const Totals& part : totals_) {
      for (int lane = 0; lane < kWidth; ++lane) {
        all.mass[lane] += part.mass[lane];
        all.dangling_mass[lane] += part.dangling_mass[lane];
        all.change[lane] += part.change[lane];
      }
    }
    return all;
  }

  [[gnu::always_inline]] ScoreVector sum(Index edge, Index end) const {
    const Node* sources = graph_.edges.neighbours.data;
    const Index last = graph_.edges.neighbours.size - 1;
    const auto term = [&](Index e, Index source) {
      if (kExceedsCache) prefetch_read(messages_ + sources[min(e + 32, last)]);
      asm("" : "+r"(source));  // keeps gcc from building vectors of single floats, which is slower
      return kWeighted ? messages_[source] * graph_.edges.weights[e] : messages_[source];
    };
    const auto pair = [&](Index e) {
      if (kWidth > 1) return term(e, sources[e]) + term(e + 1, sources[e + 1]);
      // A single set is bound by loads, so one load reads two ids.
      static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__);
      std::uint64_t both;
      std::memcpy(&both, sources + e, sizeof both);
      return term(e, both & UINT32_MAX) + term(e + 1, both >> 32);
    };
    ScoreVector even{}, odd{};
    for (; edge + 8 <= end; edge += 8) {
      even = even + (pair(edge) + pair(edge + 2));
      odd = odd + (pair(edge + 4) + pair(edge + 6));
    }
    for (; edge < end; ++edge) even = even + term(edge, sources[edge]);
    return even + odd;
  }

  [[gnu::flatten]] void gather(Span rows, ScoreVector* out, ScoreVector restart_mass) const {
    for (Index row = rows.begin; row < rows.end; ++row) {
      Index edge = graph_.edges.offsets[row];
      const Index end = graph_.edges.offsets[row + 1];
      ScoreVector total{}, compensation{};
      for (; end - edge > kMaxSumLength; edge += kMaxSumLength) {  // Kahan's compensated sum
        const ScoreVector term = sum(edge, edge + kMaxSumLength) + compensation, previous = total;
        total = total + term;
        compensation = term - (total - previous);
      }
      out[row - rows.begin] = (total + (sum(edge, end) + compensation)) * damping_;
    }
    auto seed = std::partition_point(sorted_seeds_.begin(), sorted_seeds_.end(),
                                     [&](Seed seed) { return seed.row < rows.begin; });
    for (; seed != sorted_seeds_.end() && seed->row < rows.end; ++seed) {
      out[seed->row - rows.begin][seed->lane] += restart_mass[seed->lane] * seed->weight;
    }
  }

  float get_divisor(Index row) const { return max(1.0f, graph_.divisors[row]); }

  // A single set is vectorized over adjacent rows.
  void commit_single_set(Span rows, const ScoreVector* scores, Totals& totals) const {
    for (Index first = rows.begin; first < rows.end; first += 16 * kLanes) {
      Floats mass{}, dangling_mass{}, change{};
      for_each_vector(min<Index>(16 * kLanes, rows.end - first), [&](Index i, Index count) {
        const Floats score = load(scores[first - rows.begin + i].parts, count);
        const Floats stored_divisors = load(&graph_.divisors[first + i], count);
        const Floats divisor = stored_divisors > 1 ? stored_divisors : splat(1),
                     message = score / divisor;
        mass += score;
        dangling_mass += stored_divisors == 0 ? score : Floats{};
        change += absolute(message - load(messages_[first + i].parts, count)) * divisor;
        store(messages_[first + i].parts, message, count);
      });
      totals.mass[0] += sum_lanes(mass);
      totals.dangling_mass[0] += sum_lanes(dangling_mass);
      totals.change[0] += sum_lanes(change);
    }
  }

  [[gnu::flatten]] void commit(Span rows, const ScoreVector* scores, Totals& totals) const {
    for (Index first = rows.begin; first < rows.end; first += 16) {
      ScoreVector mass{}, dangling_mass{}, change{};
      for (Index row = first; row < min(rows.end, first + 16); ++row) {
        const ScoreVector score = scores[row - rows.begin],
                          message = score * (1 / get_divisor(row));
        mass = mass + score;
        dangling_mass = dangling_mass + score * (graph_.divisors[row] == 0);
        change = change + (message - messages_[row]).magnitude() * get_divisor(row);
        messages_[row] = message;
      }
      for (int lane = 0; lane < kWidth; ++lane) {
        totals.mass[lane] += mass[lane];
        totals.dangling_mass[lane] += dangling_mass[lane];
        totals.change[lane] += change[lane];
      }
    }
  }

  void write_all(Span sets, ScoreVector scale, Output scores) const {
    parallel_parts(launch_, threads_, [&](Index part) {
      const Span nodes = split_range(scores.columns, part, threads_);
      for (Index node = nodes.begin; node < nodes.end; ++node) {
        const Index row = graph_.node_rows[node];
        if (!launch_.faults.check_range(row, scores.columns)) continue;
        ScoreVector row_scores = messages_[row] * get_divisor(row);
        for (Index set = sets.begin; set < sets.end; ++set) {
          scores[set][node] = row_scores[set - sets.begin] * scale[set - sets.begin];
        }
      }
    });
  }

  // Hubs come first, so the thresholds rise early and few rows exceed them.
  void write_top_k(Span sets, ScoreVector scale, RwrOutputs outputs) const {
    ScoreVector thresholds{};
    for (Index set = sets.begin; set < sets.end; ++set) TopKHeap(outputs.keys, set).clear();
    for (Index row = 0; row < graph_.edges.nodes(); ++row) {
      ScoreVector row_scores = messages_[row] * get_divisor(row);
      int has_candidate = 0;
#pragma omp simd reduction(| : has_candidate)
      for (int lane = 0; lane < kWidth; ++lane) {
        row_scores[lane] *= scale[lane];
        has_candidate |= int{row_scores[lane] > 0} & int{row_scores[lane] >= thresholds[lane]};
      }
      const Index node = graph_.row_nodes[row];
      if (!has_candidate || !launch_.faults.check_range(node, graph_.edges.nodes())) continue;
      if (outputs.allowed && !outputs.allowed[node]) continue;
      for (Index lane = 0; lane < sets.end - sets.begin; ++lane) {
        const TopKHeap heap(outputs.keys, sets.begin + lane);
        if (row_scores[lane] > 0) heap.push(row_scores[lane], node);
        thresholds[lane] = heap.threshold();
      }
    }
    for (Index set = sets.begin; set < sets.end; ++set) TopKHeap(outputs.keys, set).sort();
  }

  Launch launch_;
  TransposedGraph graph_;
  Seeds seeds_;
  float damping_;
  int threads_;
  std::vector<Totals> totals_;
  std::vector<Index> boundaries_;
  std::vector<Seed> sorted_seeds_;
  Buffer storage_;
  ScoreVector *messages_, *block_scores_;  // each row's outgoing message; one block's new scores
};

template <class ScoreVector, bool kWeighted, bool kExceedsCache>
void solve_groups(Launch launch, TransposedGraph graph, Seeds seeds, RwrOutputs outputs) {
  constexpr Index kWidth = ScoreVector::kWidth;
  const Index sets = outputs.errors.size, groups = ceil_div(sets, kWidth);
  // Threads that take a group each never wait, but each has its own scores to keep in the cache.
  const bool is_group_parallel = groups >= launch.threads && !kExceedsCache;
  const Index work = (graph.edges.neighbours.size + graph.edges.nodes()) * (kWidth > 1 ? 4 : 1);
  const auto solve = [&](Span range) {
    Solver<ScoreVector, kWeighted, kExceedsCache> solver(
        launch, graph, seeds, is_group_parallel ? 1 : count_parts(launch, work / 8));
    for (Index group = range.begin; group < range.end; ++group) {
      solver.solve({group * kWidth, min(sets, (group + 1) * kWidth)}, outputs);
    }
  };
  const Index chunk = min<Index>(4, ceil_div(groups, launch.threads));
  is_group_parallel ? parallel_chunks(launch, groups, chunk, solve) : solve({0, groups});
}

}  // namespace

void rwr_sweep(Launch launch, TransposedGraph graph, Seeds seeds, RwrOutputs outputs) {
  if (!validate(launch, graph.edges, graph.edges.nodes())) return;
  const auto run = [&](auto row_scores, auto exceeds_cache) {
    const auto solve = graph.edges.weights
                           ? solve_groups<decltype(row_scores), true, exceeds_cache>
                           : solve_groups<decltype(row_scores), false, exceeds_cache>;
    solve(launch, graph, seeds, outputs);
  };
  using Wide = ScoreVector<Floats, 16 / kLanes>;
  if (outputs.errors.size <= 2) return run(ScoreVector<float, 1>{}, std::false_type{});
  const bool exceeds_cache = graph.edges.nodes() * sizeof(Wide) > (4 << 20);
  exceeds_cache ? run(Wide{}, std::true_type{}) : run(Wide{}, std::false_type{});
}

}  // namespace kgfast
