// The kernels of a path GNN layer. Shapes are checked in kgfast/ops; indices here.
#pragma once

#include "common/graph_kernels.h"

namespace kgfast {

// Query i has the nodes from offsets[i] up to offsets[i + 1]. Each (query, node) is one row of the
// tensors that go with a frontier.
struct Frontier {
  Ids offsets;
  Nodes nodes;

  KG_HOST_DEVICE Index queries() const { return offsets.size - 1; }
  KG_HOST_DEVICE Span get_span(Faults faults, Index query) const {
    return faults.span(offsets, query, nodes.size);
  }
};

// The edges along which a layer sends messages: those out of `senders`, except the hidden ones.
struct Traversal {
  Edges graph;
  Index relation_count;  // with the inverses, which are the second half
  Frontier senders;
  Ids edge_offsets;  // CUDA only: [senders + 1], the prefix sums of the senders' degrees
  Index edge_count;  // CUDA only: their total
  // [queries, 3 * any]: triples to hide with their inverses. A negative relation matches all.
  Matrix<const Index> hidden;
};

// A frontier as a bitmap with ranks, which finds a node's row in constant time.
struct RowIndex {
  Matrix<const std::int32_t> words;  // [queries, ceil(nodes / 32)]
  Matrix<const Index> first_rows;    // the same shape: the number of set bits in all earlier words
};

// The message along an edge is weight * x[sender] * relations[relation].
struct MessageFactors {
  Input x;
  Input relations;  // relation_count rows for each query, or for all queries together
};

enum Reduction : int { kSum, kMax, kCountTies };

// All are added to. `relations` has rows for each query, and `weights` may be absent.
struct MessageGradients {
  Output x, relations;
  Vector<float> weights;
};

// Marks each query's rows of highest priority that fit both limits, without splitting a tie. A node
// with more than half of `max_edges` never sends. `scratch` is [2, rows].
void select_senders(Launch launch, Edges graph, Frontier frontier, Vector<const float> priorities,
                    Index max_nodes, Index max_edges, Matrix<std::int32_t> scratch,
                    Vector<bool> is_sender);

// Sets the bits of `frontier`'s nodes and of all receivers in `words`, which starts as zeros.
void mark_receivers(Launch launch, Traversal traversal, Frontier frontier,
                    Matrix<std::int32_t> words);
void count_bits(Launch launch, Vector<const std::int32_t> words, Vector<Index> counts);
// Lists the nodes of `index`, and for each its row in `previous`, or -1 if it is new.
void list_nodes(Launch launch, RowIndex index, Frontier previous, Vector<Node> nodes,
                Vector<Index> previous_rows);

// Reduces the messages into `out`. kCountTies counts those that equal `maxima`.
void propagate(Launch launch, Traversal traversal, RowIndex index, MessageFactors factors,
               int reduction, Input maxima, Output out);
// With `maxima`, only the messages that equal them get a gradient.
void propagate_backward(Launch launch, Traversal traversal, RowIndex index, MessageFactors factors,
                        Input maxima, Input d_out, MessageGradients gradients);

#ifndef KG_CUDA

// out = h + relu(layer_norm([h, scale * message] @ weight + bias) * gain + shift). A row's h is
// states[i] if its entry i of `previous_rows` is not negative, and otherwise zero.
struct NodeUpdate {
  Input states;
  Ids previous_rows;
  Input messages;
  Vector<const float> scales;
  Input weight;
  Input affine;  // three rows: bias, gain and shift
};

// `messages` is set, and so is each row of `states` that was read, which must be at most once. The
// others are added to. `weight` and `affine` have a copy per thread.
struct NodeUpdateGradients {
  Output states, messages, weight, affine;
};

// The backward pass needs `normalized` and `inverse_deviations`. They may be absent.
void update_nodes(Launch launch, NodeUpdate update, Output normalized,
                  Vector<float> inverse_deviations, Output out);
void update_nodes_backward(Launch launch, NodeUpdate update, Input normalized,
                           Vector<const float> inverse_deviations, Input d_out,
                           NodeUpdateGradients gradients);

#endif

}  // namespace kgfast
