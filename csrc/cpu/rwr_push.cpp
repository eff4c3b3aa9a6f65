// Forward push (Andersen, Chung and Lang 2006). It does at most 1 / (restart * tolerance) edges'
// worth of work, whatever the size of the graph.
#include <deque>
#include <utility>
#include <vector>

#include "common/graph_kernels.h"
#include "cpu/memory.h"
#include "cpu/thread_group.h"
#include "cpu/top_k_heap.h"

namespace kgfast {
namespace {

class ForwardPushSolver {
 public:
  ForwardPushSolver(Launch launch, Edges edges, Vector<const float> relation_weights, Seeds seeds)
      : launch_(launch),
        edges_(edges),
        relation_weights_(relation_weights),
        seeds_(seeds),
        slots_(allocate_zeros<Node>(edges.nodes())) {}

  void solve(Index set, RwrOutputs outputs) {
    const Span span = launch_.faults.span(seeds_.sets.offsets, set, seeds_.weights.size);
    for (Index i = span.begin; i < span.end; ++i)
      add_residual(seeds_.sets.ids[i], seeds_.weights[i]);
    for (Index push_count = 1; !queue_.empty(); queue_.pop_front(), ++push_count) {
      push(queue_.front());
      if (push_count % 4096 == 0) launch_.check_interrupt();
    }
    write_results(set, outputs);
    for (const State& state : states_) slots_.get()[state.node] = 0;
    states_.clear();
  }

 private:
  struct State {
    double residual, score, threshold;
    Node node;
  };

  void add_residual(Index node, double mass) {
    if (!launch_.faults.check_range(node, edges_.nodes())) return;
    Node& slot = slots_.get()[node];  // counts from 1
    if (slot == 0) {
      const Span span = edges_.get_span(launch_.faults, node);
      const double threshold = seeds_.tolerance * (span.end - span.begin);
      states_.push_back({0, 0, threshold, static_cast<Node>(node)});
      slot = static_cast<Node>(states_.size());
    }
    State& state = states_[slot - 1];
    const bool queued = state.residual > state.threshold;
    state.residual += mass;
    if (!queued && state.residual > state.threshold) queue_.push_back(slot - 1);
  }

  double weight(Index edge) const {
    if (!launch_.faults.check_weight(edges_.weight(edge))) return 0;
    if (!relation_weights_) return edges_.weight(edge);
    const Node relation = edges_.relations[edge];
    if (!launch_.faults.check_range(relation, relation_weights_.size)) return 0;
    return double{edges_.weight(edge)} * relation_weights_[relation];
  }

  // Mass that reaches a dangling node is dropped. Normalizing the result equals returning it to the
  // seeds.
  void push(Node slot) {
    const double mass = std::exchange(states_[slot].residual, 0);
    states_[slot].score += seeds_.restart * mass;
    const Span span = edges_.get_span(launch_.faults, states_[slot].node);
    double total = 0;
    for (Index edge = span.begin; edge < span.end; ++edge) total += weight(edge);
    if (total == 0) return;
    const double mass_per_weight = (1 - seeds_.restart) * mass / total;
    for (Index edge = span.begin; edge < span.end; ++edge) {
      add_residual(edges_.neighbours[edge], mass_per_weight * weight(edge));
    }
  }

  // Every score is a lower bound, so 1 minus their sum is their L1 error.
  void write_results(Index set, RwrOutputs outputs) const {
    double max_total = 0, score_sum = 0;
    for (const State& state : states_) max_total += state.score + state.residual;
    const TopKHeap heap(outputs.keys, outputs.keys ? set : 0);
    heap.clear();
    for (const State& state : states_) {
      const double score = (state.score + seeds_.restart * state.residual) / max_total;
      score_sum += score;
      if (outputs.scores) outputs.scores[set][state.node] = score;
      if (outputs.keys && score > 0 && (!outputs.allowed || outputs.allowed[state.node])) {
        heap.push(score, state.node);
      }
    }
    heap.sort();
    outputs.errors[set] = max(0.0, 1 - score_sum);
  }

  Launch launch_;
  Edges edges_;
  Vector<const float> relation_weights_;
  Seeds seeds_;
  std::unique_ptr<Node, Free> slots_;
  std::vector<State> states_;
  std::deque<Node> queue_;
};

}  // namespace

void rwr_push(Launch launch, Edges edges, Vector<const float> relation_weights, Seeds seeds,
              RwrOutputs outputs) {
  const Index sets = outputs.errors.size, chunk = min<Index>(16, ceil_div(sets, launch.threads));
  parallel_chunks(launch, sets, chunk, [&](Span range) {
    ForwardPushSolver pusher(launch, edges, relation_weights, seeds);
    for (Index set = range.begin; set < range.end; ++set) pusher.solve(set, outputs);
  });
}

}  // namespace kgfast
