// The kernels on graphs that Python sees. Shapes are checked in kgfast/ops; indices here.
#pragma once

#include "common/kernels.h"

namespace kgfast {

// Graphs are read at random, so half the bytes are half the cache misses.
using Node = std::int32_t;
using Nodes = Vector<const Node>;

// Node i's edges are those from offsets[i] up to offsets[i + 1]. Absent weights are all 1.
struct Edges {
  Ids offsets;
  Nodes neighbours;
  Vector<const float> weights;
  Nodes relations;

  KG_HOST_DEVICE Index nodes() const { return offsets.size - 1; }
  KG_HOST_DEVICE float weight(Index edge) const { return weights ? weights[edge] : 1.0f; }
  KG_HOST_DEVICE Span get_span(Faults faults, Index node) const {
    return faults.span(offsets, node, neighbours.size);
  }
};

// Tables that make a step O(1). Each is absent if the walk does not need it (walk_tables.h).
struct WalkTables {
  Ids aliases;
  Nodes sorted_neighbours;  // each node's neighbours in ascending order
  Vector<const std::int16_t> bloom_words;
  Matrix<const double> weight_totals;
};

// Walk i draws the numbers of item `first + i`. With a metapath, edges are grouped by relation.
struct WalkOptions {
  double p, q;
  Ids metapath;
  bool with_relations;
  Index seed, first;
};

// The rate moves from `rate` at the first sentence to `last_rate` after the last. Negatives come
// from the alias table `noise`; each one drawn represents up to `reuse`.
struct SkipgramOptions {
  Index window, negatives, reuse;
  Ids noise;
  float rate, last_rate;
  Index seed, first;
};

// One alias table per node, or if there are relations, per run of a node's edges in one relation.
void fill_aliases(Launch launch, Edges edges, Vector<Index> aliases);
void fill_bias_tables(Launch launch, Edges edges, Vector<std::int16_t> bloom_words,
                      Matrix<double> weight_totals);
void random_walk(Launch launch, Edges edges, WalkTables tables, WalkOptions options, Ids starts,
                 Matrix<Node> walks);
void skipgram(Launch launch, Matrix<const Node> sentences, SkipgramOptions options, Output inputs,
              Output outputs);

// out[i] = the sum of weight * x[neighbour] over node i's edges.
void sum_neighbours(Launch launch, Edges edges, Input x, Output out);
// out[edge] = the dot product of its node's row of `left` and its neighbour's row of `right`.
void edge_dots(Launch launch, Edges edges, Input left, Input right, Vector<float> out);
// Rows bounds[g] to bounds[g + 1] of x times the g-th of the stacked `weights`, or its transpose.
void grouped_matmul(Launch launch, Ids bounds, Input x, Input weights, bool transposed, Output out);
// The g-th of the stacked `d_weights` becomes x' d_out over group g's rows.
void grouped_outer(Launch launch, Ids bounds, Input x, Input d_out, Output d_weights);

// `vectors` has a row for each basis and column: a column's together, or a basis's.
struct Bases {
  Input vectors, coefficients;
  bool is_column_major;

  // One column's [bases, width] part of `vectors`, or of their gradient.
  template <class T>
  KG_HOST_DEVICE Matrix<T> get_column(Matrix<T> all, Index column) const {
    const Index count = coefficients.columns;
    if (is_column_major) return all.slice(column * count, count);
    return {all[column], count, all.columns, all.rows / count * all.stride};
  }
};

// `pairs` lists each column's relations. A pair's row is the column's bases, weighted by its
// relation's coefficients. The backward pass sets d_vectors, and adds to d_coefficients.
void mix_bases(Launch launch, Edges pairs, Bases bases, Output out);
void mix_bases_backward(Launch launch, Edges pairs, Bases bases, Input d_out, Output d_vectors,
                        Output d_coefficients);

// Row i pools the words of entities[i] with the importance weights of relations[i].
// kgfast/ops/description_pool.py has the shapes. `importance` is absent for the plain mean.
struct Pooling {
  Edges words;
  Input vectors;
  Ids entities, relations;
  Input importance;
  bool is_factored;
};

// `log_totals` keeps each row's normaliser for the backward pass, which adds to its gradients.
void description_pool(Launch launch, Pooling pooling, Output out, Vector<float> log_totals);
void description_pool_backward(Launch launch, Pooling pooling, Input out,
                               Vector<const float> log_totals, Input d_out, Output d_vectors,
                               Output d_importance);

#ifdef KG_CUDA

// All but `start` and the first row of `totals` begin as zeros.
struct SweepState {
  Input start;              // [rows, sets]: each set's seed distribution
  Output messages;          // [rows, sets]: each score over its row's divisor
  Matrix<double> hub_sums;  // [hubs, sets], for the first rows; float32 would lose precision
  // [3, sets]: the mass that restarts, the whole mass and the L1 change, all of the last sweep.
  Matrix<double> totals;
  Matrix<double> partial_totals;  // [any, 3 * sets]; many rows reduce atomic contention
};

// Adds the weights of `set_count` sets of seeds to `start`. Node v is row node_rows[v].
void scatter_seeds(Launch launch, Ragged seeds, Vector<const float> weights, Index first_set,
                   Index set_count, Nodes node_rows, Output start);
// `hub_edges` are those of the rows that have `hub_sums`.
void run_sweeps(Launch launch, Edges edges, Edges hub_edges, Vector<const float> divisors,
                double restart, SweepState state, Index sweep_count);
// Fills [sets, nodes] with scores that sum to 1.
void gather_scores(Launch launch, Vector<const float> divisors, Nodes node_rows, SweepState state,
                   Output scores);

#else

// Converts COO entries to CSR, keeping their order within each row.
void compress_rows(Launch launch, Ids rows, Ids columns, Vector<const float> values,
                   Vector<Index> offsets, Vector<Node> sorted_columns, Vector<float> sorted_values);
// Lists the distinct major * minor_count + minor in `keys`, ascending, and returns their count.
// `pair_ids` gets each entry's index among them.
Index number_pairs(Launch launch, Ids major, Ids minor, Index major_count, Index minor_count,
                   Vector<Index> keys, Vector<Index> pair_ids);

// A graph transposed and renumbered for sweeps: node v is row node_rows[v], and row i is node
// row_nodes[i]. A row sends its score times the edge's weight, divided by its entry of `divisors`,
// which is 0 for a dangling node.
struct TransposedGraph {
  Edges edges;
  Vector<const float> divisors;
  Nodes row_nodes, node_rows;
};

// Set i is nodes[offsets[i]:offsets[i + 1]], with weights that sum to 1.
struct Seeds {
  Ragged sets;
  Vector<const float> weights;
  double restart, tolerance;
};

// Either every score, or the sort keys of the best allowed ones. `errors` bounds each L1 error.
struct RwrOutputs {
  Output scores;
  Matrix<Index> keys;
  Vector<const bool> allowed;
  Vector<float> errors;
};

// Fills a TransposedGraph's tensors. Weights become fractions of their source's total.
void reverse_edges(Launch launch, Edges edges, Vector<Index> offsets, Vector<Node> sources,
                   Vector<float> weights, Vector<float> divisors, Vector<Node> row_nodes,
                   Vector<Node> node_rows);
void rwr_sweep(Launch launch, TransposedGraph graph, Seeds seeds, RwrOutputs outputs);
// `relation_weights` may be absent.
void rwr_push(Launch launch, Edges edges, Vector<const float> relation_weights, Seeds seeds,
              RwrOutputs outputs);

#endif

}  // namespace kgfast
