// Finds the paths that lead from queries to their answers, by searching from both ends. Growing a
// trie from one end would try every path of the full length, and most reach no answer.
#include <cmath>
#include <numeric>

#include "cpu/growable_array.h"
#include "cpu/path_view.h"

namespace kgfast {
namespace {

// A partial walk. `code` has its relations plus 1 as digits, the one nearest the query lowest.
struct PartialWalk {
  Node node, previous;
  float mass;
  std::uint64_t code;
};
using PartialWalks = std::vector<PartialWalk>;

// Values by a path's code, in insertion order. std::unordered_map allocates each entry, which took
// a third of the search.
template <class Value>
class PathMap {
 public:
  std::vector<std::pair<std::uint64_t, Value>> entries;

  Value& operator[](std::uint64_t code) {
    if (2 * entries.size() >= slots_.size()) grow();
    std::uint32_t& slot = slot_of(code);
    if (slot == 0) entries.push_back({code, {}}), slot = entries.size();
    return entries[slot - 1].second;
  }

  void clear() { entries.clear(), std::fill(slots_.begin(), slots_.end(), 0); }

 private:
  std::uint32_t& slot_of(std::uint64_t code) {
    for (std::size_t i = code * 0x9E3779B97F4A7C15 >> 32;; ++i) {
      std::uint32_t& slot = slots_[i & (slots_.size() - 1)];
      if (slot == 0 || entries[slot - 1].first == code) return slot;
    }
  }

  void grow() {
    slots_.assign(max<std::size_t>(64, 4 * slots_.size()), 0);
    for (std::size_t i = 0; i < entries.size(); ++i) slot_of(entries[i].first) = i + 1;
  }

  std::vector<std::uint32_t> slots_;
};

struct PathStatistics {
  Index queries = 0;
  double merit = 0;
};
using StatisticsMap = PathMap<PathStatistics>;

class PathFinder {
 public:
  PathFinder(PathGraph graph, PathQueries queries, Index length, Index budget)
      : graph_(graph), view_(graph, queries), length_(length), budget_(budget) {
    for (Index i = 0; i < length; ++i) powers_.push_back(i ? powers_.back() * base() : 1);
  }

  void search(Index query, Ids seeds, Ids answers, StatisticsMap& statistics_map) {
    view_.select_query(query);
    rng_ = SplitMix64(0, query);
    path_masses_.clear();
    PartialWalks forward_walks = create_walks(seeds, 1.0f / seeds.size),
                 backward_walks = create_walks(answers, 1);
    for (Index length = 1; length <= length_; ++length) {
      // The side with fewer edges grows, so a hub at one end is reached from the other.
      const double forward_edge_count = count_edges(forward_walks),
                   backward_edge_count = count_edges(backward_walks);
      if (length == 1) depth_ = 0;
      if (forward_edge_count <= backward_edge_count) {
        forward_walks = extend_walks(forward_walks, forward_edge_count, true), ++depth_;
      } else {
        backward_walks = extend_walks(backward_walks, backward_edge_count, false);
      }
      join(forward_walks, backward_walks, length);
    }
    for (const auto& [code, mass] : path_masses_.entries) {
      PathStatistics& statistics = statistics_map[code];
      ++statistics.queries, statistics.merit += std::sqrt(std::sqrt(min(mass, 1.0f)));
    }
  }

  std::uint64_t base() const { return 2 * graph_.relations + 1; }

 private:
  static bool has_lower_node(const PartialWalk& a, const PartialWalk& b) { return a.node < b.node; }

  static PartialWalks create_walks(Ids entities, float mass) {
    PartialWalks walks;
    for (Index i = 0; i < entities.size; ++i) walks.push_back({Node(entities[i]), -1, mass, 0});
    std::sort(walks.begin(), walks.end(), has_lower_node);
    return walks;
  }

  double count_edges(const PartialWalks& walks) const {
    double total = 0;
    for (const PartialWalk& walk : walks) {
      const Span runs = view_.runs(walk.node);
      total += graph_.edges.offsets[runs.end] - graph_.edges.offsets[runs.begin];
    }
    return total;
  }

  // Over the budget, edges are sampled systematically and reweighted. No walk backtracks.
  PartialWalks extend_walks(const PartialWalks& walks, double total, bool is_forward) {
    const double stride = max(1.0, total / budget_);
    double next = rng_.uniform() * stride;
    PartialWalks extended;
    for (const PartialWalk& walk : walks) {
      const Span runs = view_.runs(walk.node);
      for (Index run = runs.begin; run < runs.end; ++run) {
        const Nodes neighbours = view_.get_neighbours(walk.node, run);
        const Index relation =
            is_forward ? view_.relation(run) : graph_.inverse(view_.relation(run));
        const std::uint64_t code = is_forward ? walk.code + (relation + 1) * powers_[depth_]
                                              : walk.code * base() + relation + 1;
        for (; next < neighbours.size; next += stride) {
          const Node end = neighbours[static_cast<Index>(next)];
          if (end == walk.previous) continue;
          const Index degree =
              is_forward ? neighbours.size : max<Index>(1, view_.degree(end, relation));
          extended.push_back({end, walk.node, float(walk.mass * stride / degree), code});
        }
        next -= neighbours.size;
      }
    }
    sort_by_node(extended);
    return extended;
  }

  // A stable radix sort, since comparisons of nodes are unpredictable branches.
  void sort_by_node(PartialWalks& walks) {
    if (walks.size() < 64) return std::stable_sort(walks.begin(), walks.end(), has_lower_node);
    sort_buffer_.resize(walks.size());
    for (int shift = 0; (graph_.nodes() - 1) >> shift; shift += 8) {
      std::uint32_t bucket_offsets[256] = {};
      for (const PartialWalk& walk : walks) ++bucket_offsets[walk.node >> shift & 255];
      std::exclusive_scan(bucket_offsets, bucket_offsets + 256, bucket_offsets, 0u);
      for (const PartialWalk& walk : walks)
        sort_buffer_[bucket_offsets[walk.node >> shift & 255]++] = walk;
      walks.swap(sort_buffer_);
    }
  }

  // Many walks may meet at a hub, so their pairs are sampled too.
  void join(const PartialWalks& forward_walks, const PartialWalks& backward_walks, Index length) {
    const std::uint64_t shift = depth_ < length ? powers_[depth_] : 0;
    matches_.clear();
    double pairs = 0;
    auto first = backward_walks.begin(), last = first;
    for (const PartialWalk& walk : forward_walks) {
      if (first == last || first->node != walk.node) {
        while (last != backward_walks.end() && last->node < walk.node) ++last;
        for (first = last; last != backward_walks.end() && last->node == walk.node;) ++last;
      }
      if (first != last) matches_.push_back({&walk, &*first, last - first});
      pairs += last - first;
    }
    const double stride = max(1.0, pairs / budget_);
    double next = rng_.uniform() * stride;
    for (const auto& [walk, others, count] : matches_) {
      for (; next < count; next += stride) {
        const PartialWalk& other = others[static_cast<Index>(next)];
        if (walk->previous == other.previous) continue;
        path_masses_[walk->code + other.code * shift] += walk->mass * other.mass * stride;
      }
      next -= count;
    }
  }

  PathGraph graph_;
  PathView view_;
  Index length_, budget_, depth_ = 0;
  SplitMix64 rng_{0, 0};
  std::vector<std::uint64_t> powers_;
  std::vector<std::tuple<const PartialWalk*, const PartialWalk*, Index>> matches_;
  PathMap<float> path_masses_;
  PartialWalks sort_buffer_;
};

}  // namespace

std::tuple<OwnedArray<Index>, OwnedArray<Index>, OwnedArray<float>> find_paths(
    Launch launch, PathGraph graph, PathQueries queries, Ragged answers, Index length, Index budget,
    Index min_support) {
  const bool is_valid =
      validate(launch, graph, queries) && validate(launch, answers, graph.nodes());
  auto parts = map_parts<StatisticsMap>(
      launch, is_valid * queries.count(), [&](Span range, StatisticsMap& part) {
        PathFinder finder(graph, queries, length, budget);
        for (Index query = range.begin; query < range.end; ++query) {
          finder.search(query, get_list(queries.seeds, query), get_list(answers, query), part);
          launch.check_interrupt();
        }
      });
  for (std::size_t i = 1; i < parts.size(); ++i) {
    for (const auto& [code, statistics] : parts[i].entries) {
      parts[0][code].queries += statistics.queries, parts[0][code].merit += statistics.merit;
    }
  }
  std::vector<std::uint64_t> codes;
  for (const auto& [code, statistics] : parts[0].entries) {
    if (statistics.queries >= min_support) codes.push_back(code);
  }
  std::sort(codes.begin(), codes.end());
  GrowableArray<Index> paths, supports;
  GrowableArray<float> merits;
  const std::uint64_t base = 2 * graph.relations + 1;
  for (std::uint64_t code : codes) {
    supports.push(parts[0][code].queries), merits.push(parts[0][code].merit);
    for (Index step = 0; step < length; ++step, code /= base) paths.push(Index(code % base) - 1);
  }
  return {paths.release(), supports.release(), merits.release()};
}

}  // namespace kgfast
