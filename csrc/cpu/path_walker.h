// Walks one query down a trie of paths, depth first, so that paths share their prefixes' work.
#pragma once

#include <cfloat>
#include <cmath>
#include <vector>

#include "cpu/growable_array.h"
#include "cpu/path_view.h"

namespace kgfast {

struct Trie {
  struct Branch {
    Index relation;
    std::uint64_t code;  // of the whole prefix, so samples do not depend on the other paths
    std::vector<Index> children, paths;
  };
  std::vector<Branch> branches{{-1, 0, {}, {}}};
  Index depth;
  // By relation, whether two edges may end at one entity.
  std::vector<char> can_merge;
  // Where relations are few, a bit for each that a node has. Counting the lower bits finds a run.
  struct RelationMask {
    std::uint64_t bits;
    Index first_run;
  };
  std::vector<RelationMask> relation_masks;

  Trie(Launch launch, Matrix<const Index> paths, PathGraph graph)
      : depth(paths.columns), can_merge(2 * graph.relations) {
    const Faults faults = launch.faults;
    if (can_merge.size() <= 64 && !faults.any()) relation_masks.resize(graph.nodes());
    for_each_row(launch, relation_masks.size(), 16, [&](ThreadGroup, Index node) {
      RelationMask mask{0, graph.runs.offsets[node]};
      for (Index run = mask.first_run; run < graph.runs.offsets[node + 1]; ++run) {
        mask.bits |= std::uint64_t{1} << graph.runs.neighbours[run];
      }
      relation_masks[node] = mask;
    });
    Index undecided_count = faults.any() ? 0 : can_merge.size();
    for (Index run = 0; run < graph.edges.nodes() && undecided_count > 0; ++run) {
      const bool is_long = graph.edges.offsets[run + 1] - graph.edges.offsets[run] > 1;
      char& flag = can_merge[graph.inverse(graph.runs.neighbours[run])];
      if (is_long & !flag) flag = true, --undecided_count;
    }
    for (Index path = 0; path < paths.rows; ++path) {
      Index branch_id = 0;
      for (Index step = 0; step < depth && paths[path][step] != -1; ++step) {
        if (faults.check_range(paths[path][step], 2 * graph.relations))
          branch_id = child(branch_id, paths[path][step]);
      }
      branches[branch_id].paths.push_back(path);
    }
  }

 private:
  Index child(Index parent, Index relation) {
    for (Index child_id : branches[parent].children) {
      if (branches[child_id].relation == relation) return child_id;
    }
    branches.push_back({relation, SplitMix64(branches[parent].code, relation).next(), {}, {}});
    branches[parent].children.push_back(branches.size() - 1);
    return branches.size() - 1;
  }
};

// A walk's distribution over entities, each listed once.
struct Distribution {
  const Node* entities;
  const float* masses;
  Index size;
};

inline void apply_square_roots(const float* from, Index size, int roots, float* to) {
  if (roots == 0) std::copy_n(from, size, to);
  for (int i = 0; i < roots; ++i, from = to) {
    ThreadGroup{}.for_each(size, [=](Index j) { to[j] = std::sqrt(from[j]); });
  }
}

class PathWalker {
 public:
  PathWalker(Launch launch, PathGraph graph, PathQueries queries, const Trie& trie, Index budget)
      : launch_(launch),
        view_(graph, queries),
        seeds_(queries.seeds),
        trie_(trie),
        budget_(budget),
        nodes_(graph.nodes()),
        sums_(allocate_zeros<float>(nodes_)),
        child_of_(2 * graph.relations, -1),
        levels_(trie.depth + 1) {}

  // Calls visit(path, spread) for each path that reaches anything.
  template <class Visit>
  void walk(Index query, Visit visit) {
    view_.select_query(query);
    const Ids ids = get_list(seeds_, query);
    if (ids.size == 0) return;
    const std::vector<Node> seeds(ids.data, ids.data + ids.size);
    key_ = 0;
    for (Node seed : seeds) key_ += SplitMix64(seed, 0).next();
    const Flow start{{seeds.data(), ids.size}, 1};
    descend(0, 0, accumulate_edges(&start, 1, ids.size, 0, 0, levels_[0]), visit);
  }

 private:
  // One entity's mass, and its edges of one relation.
  struct Flow {
    Nodes neighbours;
    float mass;
  };
  struct SelectedRun {
    Index run;
    Node entity_index, child;
  };
  struct Bucket {
    GrowableArray<Flow> flows;
    Index edges;
    float mass;
  };
  struct Level {
    GrowableArray<Node> entities;
    GrowableArray<float> masses;
    std::vector<Bucket> buckets;
  };

  template <class Visit>
  void descend(Index branch_id, Index depth, Distribution distribution, Visit& visit) {
    const Trie::Branch& branch = trie_.branches[branch_id];
    for (Index path : branch.paths) visit(path, distribution);
    if (branch.children.empty()) return;
    if ((work_count_ += distribution.size) > 1 << 16) work_count_ = 0, launch_.check_interrupt();
    std::vector<Bucket>& buckets = levels_[depth].buckets;
    bucket_edges(branch, distribution, buckets);
    for (std::size_t i = 0; i < branch.children.size(); ++i) {
      const Bucket& bucket = buckets[i];
      if (bucket.edges == 0) continue;
      const Index child = branch.children[i];
      const float min_mass = budget_ && bucket.edges > budget_ ? bucket.mass / budget_ : 0;
      const Trie::Branch& step = trie_.branches[child];
      Level& level = levels_[depth + 1];
      const bool is_disjoint = !trie_.can_merge[step.relation] && !min_mass;
      const Distribution next = is_disjoint
                                    ? copy_edges(bucket, level)
                                    : accumulate_edges(bucket.flows.data(), bucket.flows.size,
                                                       bucket.edges, min_mass, step.code, level);
      descend(child, depth + 1, next, visit);
    }
  }

  // One pass over the entities serves all the branch's children.
  void bucket_edges(const Trie::Branch& branch, Distribution distribution,
                    std::vector<Bucket>& buckets) {
    const Index children = branch.children.size();
    if (static_cast<Index>(buckets.size()) < children) buckets.resize(children);
    for (Index i = 0; i < children; ++i) {
      child_of_[trie_.branches[branch.children[i]].relation] = i;
      buckets[i].flows.size = buckets[i].edges = 0, buckets[i].mass = 0;
    }
    // Whether a run is selected is unpredictable, so runs are first listed without a branch.
    selected_runs_.size = 0;
    children <= 4 && !trie_.relation_masks.empty() ? select_runs_by_mask(branch, distribution)
                                                   : select_runs_by_scan(distribution);
    for (Index i = 0; i < selected_runs_.size; ++i) {
      const auto [run, entity_index, child] = selected_runs_[i];
      view_.prefetch_run(selected_runs_[min(i + 16, selected_runs_.size - 1)].run);
      const Nodes neighbours = view_.get_neighbours(distribution.entities[entity_index], run);
      if (neighbours.size == 0) continue;
      prefetch_read(neighbours.data);
      Bucket& bucket = buckets[child];
      bucket.flows.push({neighbours, distribution.masses[entity_index]});
      bucket.edges += neighbours.size, bucket.mass += distribution.masses[entity_index];
    }
    for (Index child : branch.children) child_of_[trie_.branches[child].relation] = -1;
  }

  void select_runs_by_scan(Distribution distribution) {
    for (Index i = 0; i < distribution.size; ++i) {
      const Span runs = view_.runs(distribution.entities[i]);
      SelectedRun *first = selected_runs_.reserve_tail(runs.end - runs.begin), *next = first;
      for (Index run = runs.begin; run < runs.end; ++run) {
        *next = {run, static_cast<Node>(i), child_of_[view_.relation(run)]};
        next += next->child >= 0;
      }
      selected_runs_.size += next - first;
    }
  }

  void select_runs_by_mask(const Trie::Branch& branch, Distribution distribution) {
    const Trie::RelationMask* relation_masks = trie_.relation_masks.data();
    for (Node child = 0; child < static_cast<Node>(branch.children.size()); ++child) {
      const std::uint64_t bit = std::uint64_t{1} << trie_.branches[branch.children[child]].relation;
      SelectedRun *first = selected_runs_.reserve_tail(distribution.size), *next = first;
      for (Node i = 0; i < distribution.size; ++i) {
        const auto [bits, first_run] = relation_masks[distribution.entities[i]];
        *next = {first_run + __builtin_popcountll(bits & (bit - 1)), i, child};
        next += (bits & bit) != 0;
      }
      selected_runs_.size += next - first;
    }
  }

  // If no two edges end at one entity, no accumulation is needed.
  static Distribution copy_edges(const Bucket& bucket, Level& level) {
    Node* entities = level.entities.reserve_tail(bucket.edges);
    float* masses = level.masses.reserve_tail(bucket.edges);
    for (Index i = 0, size = 0; i < bucket.flows.size; size += bucket.flows[i++].neighbours.size) {
      const Nodes neighbours = bucket.flows[i].neighbours;
      const float edge_mass = max(bucket.flows[i].mass / neighbours.size, FLT_MIN);
      for (Index j = 0; j < neighbours.size; ++j)
        entities[size + j] = neighbours[j], masses[size + j] = edge_mass;
    }
    return {entities, masses, bucket.edges};
  }

  // Edges that would carry less than `min_mass` are sampled systematically, and then carry
  // `min_mass`.
  Distribution accumulate_edges(const Flow* flows, Index count, Index edges, float min_mass,
                                std::uint64_t code, Level& level) {
    Node* entities = level.entities.reserve_tail(min(edges, nodes_) + 1);
    float *masses = level.masses.reserve_tail(min(edges, nodes_) + 1), *sums = sums_.get();
    Index size = 0;
    // Masses stay above zero, so that a sum of zero marks an entity as new.
    const auto add_mass = [&](Node entity, float mass) {
      entities[size] = entity;
      size += sums[entity] == 0;
      sums[entity] += mass;
    };
    double until_sample = min_mass ? SplitMix64(key_, code).uniform() * min_mass : 0;
    for (const Flow* flow = flows; flow != flows + count; ++flow) {
      const Nodes neighbours = flow->neighbours;
      const float edge_mass = max(flow->mass / neighbours.size, FLT_MIN);
      if (edge_mass >= min_mass) {
        for (Index i = 0; i < neighbours.size; ++i) add_mass(neighbours[i], edge_mass);
        continue;
      }
      const double per_mass = neighbours.size / double{flow->mass};
      for (; until_sample < flow->mass; until_sample += min_mass) {
        add_mass(neighbours[min<Index>(until_sample * per_mass, neighbours.size - 1)], min_mass);
      }
      until_sample -= flow->mass;
    }
    for (Index i = 0; i < size; ++i) masses[i] = std::exchange(sums[entities[i]], 0);
    return {entities, masses, size};
  }

  Launch launch_;
  PathView view_;
  Ragged seeds_;
  const Trie& trie_;
  Index budget_, nodes_, work_count_ = 0;
  std::uint64_t key_ = 0;
  std::unique_ptr<float, Free> sums_;
  std::vector<Node> child_of_;
  std::vector<Level> levels_;
  GrowableArray<SelectedRun> selected_runs_;
};

}  // namespace kgfast
