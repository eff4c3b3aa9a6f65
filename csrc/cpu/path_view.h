// One query's view of a graph: without its hidden triples, or edges at or after its time limit.
#pragma once

#include <algorithm>
#include <array>
#include <map>
#include <vector>

#include "common/path_kernels.h"
#include "cpu/edges.h"

namespace kgfast {

inline bool validate(Launch launch, Ragged lists, Index limit) {
  validate_offsets(launch.faults, lists.offsets, lists.ids.size);
  for (Index i = 0; i < lists.ids.size; ++i) launch.faults.check_range(lists.ids[i], limit);
  return !launch.faults.any();
}

inline bool validate(Launch launch, PathGraph graph, PathQueries queries) {
  const Ragged hidden = queries.hidden;
  validate_offsets(launch.faults, hidden.offsets, hidden.ids.size / 3);
  for (Index i = 0; i < hidden.ids.size; ++i) {
    launch.faults.check_range(hidden.ids[i], i % 3 == 1 ? 2 * graph.relations : graph.nodes());
  }
  return validate(launch, queries.seeds, graph.nodes()) &&
         validate(launch, graph.runs, 2 * graph.relations) &&
         validate(launch, graph.edges, graph.nodes());
}

inline Ids get_list(Ragged lists, Index i) {
  return lists.offsets ? lists.ids.slice(lists.offsets[i], lists.offsets[i + 1] - lists.offsets[i])
                       : Ids{};
}

class PathView {
 public:
  PathView(PathGraph graph, PathQueries queries)
      : graph_(graph), queries_(queries), has_hidden_(queries.hidden.offsets ? graph.nodes() : 0) {}

  void select_query(Index query) {
    query_ = query;
    for (const auto& triple : hidden_) has_hidden_[triple[0]] = false;
    hidden_.clear(), visible_cache_.clear();
    const Ragged hidden = queries_.hidden;
    if (!hidden.offsets) return;
    for (Index i = hidden.offsets[query]; i < hidden.offsets[query + 1]; ++i) {
      const Index* triple = &hidden.ids[3 * i];
      hidden_.push_back({triple[0], triple[1], triple[2]});
      hidden_.push_back({triple[2], graph_.inverse(triple[1]), triple[0]});
      has_hidden_[triple[0]] = has_hidden_[triple[2]] = true;
    }
    std::sort(hidden_.begin(), hidden_.end());
  }

  Span runs(Index node) const { return {graph_.runs.offsets[node], graph_.runs.offsets[node + 1]}; }
  Index relation(Index run) const { return graph_.runs.neighbours[run]; }

  void prefetch_run(Index run) const { prefetch_read(&graph_.edges.offsets[run]); }

  // Valid until the next `select_query`.
  Nodes get_neighbours(Index node, Index run) {
    const Index begin = graph_.edges.offsets[run];
    Nodes all = graph_.edges.neighbours.slice(begin, graph_.edges.offsets[run + 1] - begin);
    if (queries_.before) {
      const double *times = &graph_.times[begin], limit = queries_.before[query_];
      all.size = std::lower_bound(times, times + all.size, limit) - times;
    }
    return !hidden_.empty() && has_hidden_[node] ? remove_hidden(node, run, all) : all;
  }

  Index degree(Index node, Index of_relation) {
    const Node* relations = graph_.runs.neighbours.data;
    const Span span = runs(node);
    const Index run =
        std::lower_bound(relations + span.begin, relations + span.end, of_relation) - relations;
    return run < span.end && relation(run) == of_relation ? get_neighbours(node, run).size : 0;
  }

 private:
  using Triple = std::array<Index, 3>;

  Nodes remove_hidden(Index node, Index run, Nodes all) {
    const auto first =
        std::lower_bound(hidden_.begin(), hidden_.end(), Triple{node, relation(run), 0});
    if (first == hidden_.end() || (*first)[0] != node || (*first)[1] != relation(run)) return all;
    auto [entry, is_new] = visible_cache_.try_emplace(run);
    std::vector<Node>& visible = entry->second;
    for (Index i = 0; is_new && i < all.size; ++i) {
      if (!std::binary_search(first, hidden_.end(), Triple{node, relation(run), all[i]})) {
        visible.push_back(all[i]);
      }
    }
    return {visible.data(), static_cast<Index>(visible.size())};
  }

  PathGraph graph_;
  PathQueries queries_;
  Index query_ = 0;
  std::vector<Triple> hidden_;
  std::vector<char> has_hidden_;
  std::map<Index, std::vector<Node>> visible_cache_;
};

}  // namespace kgfast
