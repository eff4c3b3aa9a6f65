// The kernels that walk paths of relations. They run only on the CPU, and allocate their results,
// whose size is not known in advance. kgfast/ops/paths.py describes the arguments.
#pragma once

#include <cstdlib>
#include <memory>
#include <tuple>

#include "common/graph_kernels.h"

namespace kgfast {

// A node's edges lie in runs of one relation. The "neighbours" of `runs` are those relations, in
// order, and the "nodes" of `edges` are the runs. With `times`, a run's oldest edges come first.
struct PathGraph {
  Edges runs, edges;
  Vector<const double> times;
  Index relations;  // inverses not counted

  Index nodes() const { return runs.nodes(); }
  Index inverse(Index relation) const {
    return relation + (relation < relations ? 1 : -1) * relations;
  }
};

// `hidden.ids` has three ids for each triple that its offsets count.
struct PathQueries {
  Ragged seeds, hidden;
  Vector<const double> before;

  Index count() const { return seeds.offsets.size - 1; }
};

// Each row of `paths` lists relations, and may end in -1s.
struct PathOptions {
  Matrix<const Index> paths;
  Index budget;
};

// A score is the sum over paths of weight times feature: the probability after `roots` square
// roots.
struct PathWeights {
  Vector<const float> weights;
  int roots;
};

struct NegativeOptions {
  Ragged answers, known;
  Vector<const float> prior;
  Vector<const bool> allowed;
  Index unreached, seed;
};

// An array whose ownership passes to Python.
template <class T>
struct OwnedArray {
  std::shared_ptr<T> data;
  Index size;
};

std::tuple<OwnedArray<Index>, OwnedArray<Node>, OwnedArray<float>> path_walk(Launch launch,
                                                                             PathGraph graph,
                                                                             PathQueries queries,
                                                                             PathOptions options);
// Adds to `scores`.
void path_scores(Launch launch, PathGraph graph, PathQueries queries, PathOptions options,
                 PathWeights weights, Output scores);
// Rows per query; each row's entity, count and number of features; their paths and values.
std::tuple<OwnedArray<Index>, OwnedArray<Node>, OwnedArray<float>, OwnedArray<Index>,
           OwnedArray<Node>, OwnedArray<float>>
path_examples(Launch launch, PathGraph graph, PathQueries queries, PathOptions options,
              PathWeights weights, NegativeOptions negatives);
// Paths, `length` numbers each; for how many queries each reaches an answer; and their merits.
std::tuple<OwnedArray<Index>, OwnedArray<Index>, OwnedArray<float>> find_paths(
    Launch launch, PathGraph graph, PathQueries queries, Ragged answers, Index length, Index budget,
    Index min_support);

}  // namespace kgfast
