// One walk both ranks a query's negatives and gives the features of those that are kept.
#include <numeric>

#include "common/sort_key.h"
#include "cpu/path_walker.h"

namespace kgfast {
namespace {

struct Examples {
  GrowableArray<Index> rows_per_query, features_per_row;
  GrowableArray<Node> entities, paths;
  GrowableArray<float> counts, values;
};

class ExampleBuilder {
 public:
  ExampleBuilder(Index nodes, PathWeights weights, NegativeOptions options, Examples& out)
      : weights_(weights), options_(options), out_(out), states_(nodes) {
    for (Index entity = 0; entity < nodes; ++entity) {
      if (options.allowed && !options.allowed[entity]) continue;
      allowed_.push_back(entity);
      if (options.prior && options.prior[entity] > 0) prior_entities_.push_back(entity);
    }
  }

  void add_path(Index path, Distribution distribution) {
    float* features = features_.reserve_tail(distribution.size);
    apply_square_roots(distribution.masses, distribution.size, weights_.roots, features);
    const float weight = weights_.weights[path];
    for (Index i = 0; i < distribution.size; ++i)
      visit_entity(distribution.entities[i]).score += weight * features[i];
    reached_.append(distribution.entities, distribution.size);
    features_.size += distribution.size;
    path_ends_.push_back({path, features_.size});
  }

  void finish(Index query) {
    first_row_ = out_.entities.size;
    const Ids answers = get_list(options_.answers, query), known = get_list(options_.known, query);
    for (Index i = 0; i < answers.size; ++i) add_row(answers[i], 0);
    for (Index i = 0; i < known.size; ++i) visit_entity(known[i]).is_answer = true;
    for (Node entity : prior_entities_) visit_entity(entity);
    add_unreached(query, add_ranked());
    out_.rows_per_query.push(out_.entities.size - first_row_);
    write_features();
    for (Node entity : visited_) states_[entity] = {};
    visited_.clear(), path_ends_.clear();
    reached_.size = features_.size = 0;
  }

 private:
  struct State {
    float score = 0;
    Node row = -1;
    bool is_visited = false, is_answer = false;
  };

  State& visit_entity(Node entity) {
    State& state = states_[entity];
    if (!state.is_visited) state.is_visited = true, visited_.push_back(entity);
    return state;
  }

  // A negative represents `count` negatives. An answer has a count of zero.
  void add_row(Node entity, float count) {
    State& state = visit_entity(entity);
    if (state.row >= 0) return;
    state.row = out_.entities.size - first_row_;
    out_.entities.push(entity), out_.counts.push(count);
  }

  // Takes positions 0, 1, 3, 6, 10 and so on. Returns how many allowed entities are unvisited.
  Index add_ranked() {
    Index unvisited_count = allowed_.size();
    ranked_.clear();
    for (Node entity : visited_) {
      if (options_.allowed && !options_.allowed[entity]) continue;
      --unvisited_count;
      const State state = states_[entity];
      const float score = state.score + (options_.prior ? options_.prior[entity] : 0);
      if (!state.is_answer && state.row < 0) ranked_.push_back(sort_key(score, entity));
    }
    std::sort(ranked_.begin(), ranked_.end(), std::greater<>());
    const Index size = ranked_.size();
    // A short list is in much the same order for every query, so strides would skip the same
    // entities.
    const bool takes_all = options_.unreached > 0 && size <= 64;
    for (Index position = 0, stride = 1; position < size;
         position += stride, stride += !takes_all) {
      add_row(static_cast<Node>(~ranked_[position]), min(stride, size - position));
    }
    return unvisited_count;
  }

  void add_unreached(Index query, Index unvisited_count) {
    const Index first = out_.entities.size, sample_count = min(options_.unreached, unvisited_count);
    SplitMix64 rng(options_.seed, query);
    for (Index attempts = 8 * sample_count;
         attempts > 0 && out_.entities.size < first + sample_count; --attempts) {
      const Node entity = allowed_[SplitMix64::to_bounded(rng.next(), allowed_.size())];
      if (!states_[entity].is_visited) add_row(entity, 1);
    }
    for (Index row = first; row < out_.entities.size; ++row) {
      out_.counts[row] = static_cast<float>(unvisited_count) / (out_.entities.size - first);
    }
  }

  void write_features() {
    struct Entry {
      Node row, path;
      float value;
    };
    std::vector<Entry> entries;
    std::vector<Index> row_offsets(out_.entities.size - first_row_);
    Index i = 0;
    for (const auto& [path, end] : path_ends_) {
      for (; i < end; ++i) {
        const Node row = states_[reached_[i]].row;
        if (row >= 0) ++row_offsets[row], entries.push_back({row, path, features_[i]});
      }
    }
    out_.features_per_row.append(row_offsets.data(), row_offsets.size());
    std::exclusive_scan(row_offsets.begin(), row_offsets.end(), row_offsets.begin(), Index{0});
    Node* paths = out_.paths.reserve_tail(entries.size());
    float* values = out_.values.reserve_tail(entries.size());
    for (const Entry& entry : entries) {
      paths[row_offsets[entry.row]] = entry.path;
      values[row_offsets[entry.row]++] = entry.value;
    }
    out_.paths.size += entries.size(), out_.values.size += entries.size();
  }

  PathWeights weights_;
  NegativeOptions options_;
  Examples& out_;
  Index first_row_ = 0;
  std::vector<State> states_;
  std::vector<Node> allowed_, prior_entities_, visited_;
  std::vector<Index> ranked_;
  std::vector<std::pair<Node, Index>> path_ends_;
  GrowableArray<Node> reached_;
  GrowableArray<float> features_;
};

}  // namespace

std::tuple<OwnedArray<Index>, OwnedArray<Node>, OwnedArray<float>, OwnedArray<Index>,
           OwnedArray<Node>, OwnedArray<float>>
path_examples(Launch launch, PathGraph graph, PathQueries queries, PathOptions options,
              PathWeights weights, NegativeOptions negatives) {
  const bool is_valid = validate(launch, graph, queries) &&
                        validate(launch, negatives.answers, graph.nodes()) &&
                        validate(launch, negatives.known, graph.nodes());
  const Trie trie(launch, options.paths, graph);
  auto parts =
      map_parts<Examples>(launch, is_valid * queries.count(), [&](Span range, Examples& out) {
        PathWalker walker(launch, graph, queries, trie, options.budget);
        ExampleBuilder builder(graph.nodes(), weights, negatives, out);
        for (Index query = range.begin; query < range.end; ++query) {
          walker.walk(query, [&](Index path, Distribution distribution) {
            builder.add_path(path, distribution);
          });
          builder.finish(query);
        }
      });
  const auto all = [&](auto field) { return concatenate_parts(launch, parts, field); };
  return {all(&Examples::rows_per_query),   all(&Examples::entities), all(&Examples::counts),
          all(&Examples::features_per_row), all(&Examples::paths),    all(&Examples::values)};
}

}  // namespace kgfast
