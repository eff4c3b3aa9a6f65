// One step of a walk, split into stages that each read what the previous stage prefetched. The CPU
// interleaves many walks between stages; on the GPU a thread runs them in turn.
//
// node2vec's bias is exact, by rejection (as in KnightKing). No product feeds a sum except through
// fma, so compilers have nothing to contract, and all devices give the same result.
#pragma once

#include <cmath>

#include "common/alias.h"

namespace kgfast {

// A binary search in an ascending span that is not empty, with no branch on the data.
struct BinarySearch {
  Index low, size;

  // Returns whether the search needs another step.
  KG_HOST_DEVICE bool halve(Nodes sorted_neighbours, Index value) {
    const Index half = size >> 1;
    low += sorted_neighbours[low + half] < value ? half : 0;
    return (size -= half) > 1;
  }
  KG_HOST_DEVICE Index result(Nodes sorted_neighbours, Index value) const {
    return low + (sorted_neighbours[low] < value);
  }
};

// The first index in an ascending span whose element is not below `value`.
KG_HOST_DEVICE inline Index lower_bound(Nodes sorted_neighbours, Span span, Index value) {
  if (span.begin == span.end) return span.end;
  BinarySearch search{span.begin, span.end - span.begin};
  while (search.halve(sorted_neighbours, value)) {
  }
  return search.result(sorted_neighbours, value);
}

// A node's `bloom_words` are a Bloom filter of its neighbours, at 16 bits an edge. One read rules
// out all but about 2% of the other nodes.
struct BloomProbe {
  Index index;
  std::int16_t bits;

  BloomProbe() = default;
  KG_HOST_DEVICE BloomProbe(Span span, Node neighbour) {
    std::uint64_t hash = static_cast<std::uint64_t>(neighbour) * 0x9E3779B97F4A7C15ull;
    index = span.begin + SplitMix64::to_bounded(hash, span.end - span.begin);
    hash = (hash ^ hash >> 29) * 0xBF58476D1CE4E5B9ull;
    bits = static_cast<std::int16_t>(1 << (hash >> 60) | 1 << (hash >> 56 & 15) |
                                     1 << (hash >> 52 & 15));
  }
};

struct Walk {
  SplitMix64 rng;
  Node* out;
  Span choices,
      previous_edges;  // the edges that this step may take, and all those of the previous node
  Index edge;          // proposed; -1 at a dangling node
  Index step, rejections;
  Node node, previous, next;
  std::uint32_t random_bits;
  BloomProbe probe;
  BinarySearch search;
  bool accepted;
};

// kPlain means no weights, bias, metapath or relation tokens, which halves a step's work.
template <bool kPlain>
class Walker {
 public:
  Walker(Faults faults, Edges edges, WalkTables tables, WalkOptions options, Ids starts,
         Matrix<Node> walks)
      : faults_(faults),
        edges_(edges),
        tables_(tables),
        options_(options),
        starts_(starts),
        walks_(walks) {
    // Biases are scaled to at most 1, except the return bias when `weight_totals` lets it be
    // sampled as an outlier.
    const double max_bias = max(max(1.0, 1 / options.q), tables.weight_totals ? 0 : 1 / options.p);
    return_bias_ = 1 / options.p / max_bias;
    near_bias_ = 1 / max_bias;
    far_bias_ = 1 / options.q / max_bias;
  }

  KG_HOST_DEVICE bool is_weighted() const { return !kPlain && tables_.aliases; }
  KG_HOST_DEVICE bool is_biased() const { return !kPlain && tables_.bloom_words; }

  // Whether the walk has a step to take.
  KG_HOST_DEVICE bool start(Walk& walk, Index item) const {
    walk = {};
    walk.rng = SplitMix64(options_.seed, options_.first + item);
    walk.out = walks_[item];
    walk.previous = -1;
    const bool is_valid = faults_.check_range(starts_[item], edges_.nodes());
    return is_valid && visit_node(walk, static_cast<Node>(starts_[item]));
  }

  KG_HOST_DEVICE void propose_edge(Walk& walk) const {
    // Only a metapath's choices cost more to find again than this branch would.
    if (kPlain || !options_.metapath || walk.rejections == 0) walk.choices = choices(walk);
    const Index count = walk.choices.end - walk.choices.begin;
    const std::uint64_t bits = walk.rng.next();
    walk.edge = count > 0 ? walk.choices.begin + SplitMix64::to_bounded(bits, count) : -1;
    if (!kPlain) walk.random_bits = static_cast<std::uint32_t>(bits);
    if (count == 0) return;
    if (is_weighted()) return prefetch_read(&tables_.aliases[walk.edge]);
    prefetch_read(&edges_.neighbours[walk.edge]);
  }

  // For weighted walks only.
  KG_HOST_DEVICE void apply_alias(Walk& walk) const {
    if (walk.edge < 0) return;
    const auto [begin, end] = walk.choices;
    const Index index =
        follow_alias(tables_.aliases[walk.edge], walk.edge - begin, walk.random_bits);
    walk.edge = index != -1 && faults_.check_range(index, end - begin) ? begin + index : -1;
    if (walk.edge >= 0) prefetch_read(&edges_.neighbours[walk.edge]);
  }

  // Biased walks add prefetch_probe and test_proposal, and if the Bloom filter is inconclusive,
  // step_search and finish_search.
  KG_HOST_DEVICE void prefetch_probe(Walk& walk) const {
    walk.next = walk.edge < 0 ? 0 : edges_.neighbours[walk.edge];
    walk.probe = BloomProbe(walk.previous_edges, walk.next);
    prefetch_read(&tables_.bloom_words[walk.probe.index]);
  }

  // Decides as if the proposed node were far from the previous one. Returns whether it may be near,
  // and that would change the decision.
  KG_HOST_DEVICE bool test_proposal(Walk& walk) const {
    walk.accepted = true;
    if (walk.edge < 0 || walk.previous < 0) return false;
    double threshold = walk.rng.uniform();
    if (tables_.weight_totals) {
      threshold *= 1 + (return_bias_ - 1) / tables_.weight_totals[walk.node][1];
      if (threshold >= 1) {
        walk.accepted = sample_return_edge(walk, threshold);
        return false;
      }
    }
    const bool is_return = walk.next == walk.previous;
    walk.accepted = threshold < (is_return ? return_bias_ : far_bias_);
    walk.search = {walk.previous_edges.begin, walk.previous_edges.end - walk.previous_edges.begin};
    return !is_return & (walk.accepted != (threshold < near_bias_)) & is_set(walk.probe);
  }

  KG_HOST_DEVICE bool step_search(Walk& walk) const {
    const bool has_more = walk.search.halve(tables_.sorted_neighbours, walk.next);
    prefetch_read(&tables_.sorted_neighbours[walk.search.low + (walk.search.size >> 1)]);
    return has_more;
  }

  KG_HOST_DEVICE void finish_search(Walk& walk) const {
    walk.accepted ^= contains(walk.previous_edges,
                              walk.search.result(tables_.sorted_neighbours, walk.next), walk.next);
  }

  // For biased walks only. After many rejections, one pass over the edges is cheaper than further
  // proposals.
  KG_HOST_DEVICE bool should_retry(Walk& walk) const {
    walk.rejections += !walk.accepted;
    return !walk.accepted & (walk.rejections < 16 + walk.choices.end - walk.choices.begin);
  }

  // Takes an edge. Returns whether the walk continues.
  KG_HOST_DEVICE bool take_edge(Walk& walk) const {
    if (walk.edge < 0) return finish(walk);
    if (is_biased() && !walk.accepted) walk.edge = choose_exactly(walk);
    const Node next = edges_.neighbours[walk.edge];
    if (!faults_.check_range(next, edges_.nodes())) return finish(walk);
    if (!kPlain) {
      if (options_.with_relations) {
        const Index relation = edges_.relations[walk.edge];
        if (!faults_.check_range(relation, INT32_MAX - edges_.nodes())) return finish(walk);
        *walk.out++ = static_cast<Node>(edges_.nodes() + relation);
      }
      walk.previous_edges = options_.metapath ? edges_.get_span(faults_, walk.node) : walk.choices;
      walk.previous = walk.node;
      walk.rejections = 0;
    }
    return visit_node(walk, next);
  }

 private:
  // How many entries a walk of this many nodes has.
  KG_HOST_DEVICE Index count_entries(Index nodes) const {
    return !kPlain && options_.with_relations ? 2 * nodes - 1 : nodes;
  }

  KG_HOST_DEVICE bool visit_node(Walk& walk, Node node) const {
    *walk.out++ = walk.node = node;
    prefetch_read(&edges_.offsets[node]);
    if (!kPlain && tables_.weight_totals) prefetch_read(tables_.weight_totals[node]);
    return count_entries(++walk.step) < walks_.columns;
  }

  KG_HOST_DEVICE bool finish(Walk& walk) const {
    for (Index i = count_entries(walk.step); i < walks_.columns; ++i) *walk.out++ = -1;
    return false;
  }

  KG_HOST_DEVICE Span choices(const Walk& walk) const {
    const Span all = edges_.get_span(faults_, walk.node);
    if (kPlain || !options_.metapath) return all;
    const Index relation = options_.metapath[(walk.step - 1) % options_.metapath.size];
    const Index begin = lower_bound(edges_.relations, all, relation);
    return {begin, lower_bound(edges_.relations, {begin, all.end}, relation + 1)};
  }

  KG_HOST_DEVICE bool is_set(BloomProbe probe) const {
    return (tables_.bloom_words[probe.index] & probe.bits) == probe.bits;
  }

  KG_HOST_DEVICE bool contains(Span span, Index index, Node node) const {
    return tables_.sorted_neighbours[min(index, span.end - 1)] == node;
  }

  // The part of the return bias above 1 is an outlier region appended to the rejection envelope,
  // sized for the heaviest neighbour. So a low p does not raise the other edges' rejection rate.
  KG_HOST_DEVICE bool sample_return_edge(Walk& walk, double threshold) const {
    double weight = 0;
    const Index first = lower_bound(tables_.sorted_neighbours, walk.choices, walk.previous);
    for (Index e = first; e < walk.choices.end && tables_.sorted_neighbours[e] == walk.previous;
         ++e) {
      weight += flush_subnormal(edges_.weight(e));
      if (flush_subnormal(edges_.weight(e)) > 0 &&
          should_replace(walk, flush_subnormal(edges_.weight(e)), weight))
        walk.edge = e;
    }
    return weight > 0 &&
           threshold < 1 + (return_bias_ - 1) / (tables_.weight_totals[walk.node][0] / weight);
  }

  // Reservoir sampling: whether an edge replaces the choice among those before it.
  KG_HOST_DEVICE static bool should_replace(Walk& walk, double weight, double total_so_far) {
    return walk.rng.uniform() * total_so_far < weight;
  }

  KG_HOST_DEVICE Index choose_exactly(Walk& walk) const {
    Index chosen = walk.choices.begin;
    double total = 0;
    for (Index edge = walk.choices.begin; edge < walk.choices.end; ++edge) {
      const Node next = edges_.neighbours[edge];
      const bool is_near =
          is_set(BloomProbe(walk.previous_edges, next)) &&
          contains(walk.previous_edges,
                   lower_bound(tables_.sorted_neighbours, walk.previous_edges, next), next);
      const double bias = next == walk.previous ? return_bias_ : is_near ? near_bias_ : far_bias_;
      const double weight = flush_subnormal(edges_.weight(edge));
      total = fma(weight, bias, total);
      if (should_replace(walk, weight * bias, total)) chosen = edge;
    }
    return chosen;
  }

  Faults faults_;
  Edges edges_;
  WalkTables tables_;
  WalkOptions options_;
  Ids starts_;
  Matrix<Node> walks_;
  double return_bias_, near_bias_, far_bias_;
};

// Calls run(walker) with the walker that these options need.
template <class Run>
void with_walker(Faults faults, Edges edges, WalkTables tables, WalkOptions options, Ids starts,
                 Matrix<Node> walks, Run run) {
  if (tables.aliases || tables.bloom_words || options.metapath || options.with_relations) {
    run(Walker<false>(faults, edges, tables, options, starts, walks));
  } else {
    run(Walker<true>(faults, edges, tables, options, starts, walks));
  }
}

}  // namespace kgfast
