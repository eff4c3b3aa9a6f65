// The kernels that Python sees. Shapes are checked in kgfast/ops; indices are checked here.
#pragma once

#include <string>
#include <tuple>

#include "common/launch.h"
#include "common/random.h"

namespace kgfast {

// Kernels written once for both devices (the headers that cpu/elementwise.cpp includes).

// out[i] = dropout(table[ids[i]])
void look_up(Launch launch, Input table, Ids ids, Dropout dropout, Output out);
// d_table[ids[i]] += dropout(d_out[i]), with the mask of the forward pass.
void look_up_backward(Launch launch, Input d_out, Ids ids, Dropout dropout, Output d_table);
// x = dropout(relu(x + bias))
void activate(Launch launch, Output x, Vector<const float> bias, Dropout dropout);
// Turns the gradient of activate's result `y` into that of its input, in place.
void activate_backward(Launch launch, Output gradient, Input y, float dropout_rate);

// One step of a gated cell. `gates` [rows, gates * width] holds the input's products. The forward
// pass replaces them by the activations, and the backward pass by their gradient. `previous` is a
// GRU's last state or an LSTM's last cell, and `dropout` applies to the new state.
struct CellStep {
  Output gates;
  Input previous;
  Dropout dropout;
};
// `recurrent` holds the last state's products. The backward pass replaces them by their gradient,
// and `d_state` by the gradient that goes directly to `previous`.
void gru_cell(Launch launch, CellStep step, Input recurrent, Vector<const float> bias,
              Output state);
void gru_cell_backward(Launch launch, CellStep step, Output recurrent, Output d_state);
// `gates` includes the last state's products. The backward pass overwrites `d_state`, and replaces
// `d_cell` by the gradient of `previous`.
void lstm_cell(Launch launch, CellStep step, Vector<const float> bias, Output cell, Output state);
void lstm_cell_backward(Launch launch, CellStep step, Input cell, Output d_state, Output d_cell);

// out (+)= a * b, or a * conj(b), where a row holds real parts and then imaginary parts.
void complex_product(Launch launch, Input a, Input b, bool conjugate, bool accumulate, Output out);
// penalty[i] = weight[i] * the sum of cubed moduli of table[ids[i]], and its gradient is added to
// d_table if that is given. An id of weight zero is not read.
void cubic_penalty(Launch launch, Input table, Ids ids, Vector<const float> weight, bool is_complex,
                   Vector<float> penalty, Output d_table);

constexpr Index kNoRow = -100;

// For `scale` times a mean over the targets that are not kNoRow. Every element of `unit_weights`
// gets one target's weight. If given, `row_totals` gets the sum over each row's targets, and
// `slot_weights` the weight of each target slot.
void target_weights(Launch launch, Matrix<const Index> targets, float scale,
                    Vector<float> unit_weights, Vector<float> row_totals,
                    Vector<float> slot_weights);

// Checks the targets' range, and fills `row_weights` with the gradient of their mean or sum.
void prepare_row_weights(Launch launch, Ids targets, Index ignore_index, Index class_count,
                         bool is_mean, Vector<float> row_weights);
// result[0] = the sum of `losses`, or its mean over the targets that are not ignored.
void reduce_losses(Launch launch, Vector<const float> losses, Ids targets, Index ignore_index,
                   bool is_mean, Vector<float> result);
// values *= factor[0], without touching them if that is 1.
void scale_unless_one(Launch launch, Vector<float> values, Vector<const float> factor);

// Turns sort keys (sort_key.h) into their ids, in place. kNoCandidate gets the id -1.
void split_keys(Launch launch, Vector<Index> keys, float missing_score, Vector<float> scores);

// A table with sparse updates: AdaGrad without decay, or SGD if `squared_sum` is absent. With one
// column, `squared_sum` accumulates each row's mean square. `row_slots` is scratch, one per row.
struct SparseTable {
  Output weight, squared_sum;
  Vector<std::int32_t> row_slots;
};
// Row i of `gradient`, which is overwritten, belongs to ids[i] unless that is kNoRow.
void row_step(Launch launch, SparseTable table, Output gradient, Ids ids, Vector<const float> rate);

// kgfast/ops/margin.py describes these. `ids` is contiguous.
struct MarginBatch {
  Input entities, relations;
  Matrix<const Index> ids;
  Ids relation_ids;
  Vector<const bool> backward;
  Input text;
};
// Each (answer, negative) pair has the weight `scale`.
struct MarginOptions {
  float margin;
  int norm;
  float alpha;
  bool unit_length;
  float scale;
};
// Only rows whose id is not kNoRow are written, and all of `text`.
struct MarginGradients {
  Output rows, relations, text;
  Vector<Index> ids, relation_ids;
};
void margin_loss(Launch launch, MarginBatch triples, MarginOptions options, Vector<float> losses,
                 MarginGradients d);
// One batch and update for each learning rate. `d` is scratch for one batch.
void margin_steps(Launch launch, MarginBatch triples, MarginOptions options, Vector<float> losses,
                  MarginGradients d, SparseTable entities, SparseTable relations,
                  Vector<const float> rates);

// One update of `weight`, after which `gradient` is zero. Rate and step count live on the device.
void sgd_step(Launch launch, Vector<float> weight, Vector<float> gradient, Vector<const float> rate,
              float decay);
void adagrad_step(Launch launch, Vector<float> weight, Vector<float> gradient,
                  Vector<float> squared_sum, Vector<const float> rate, float decay);
// `decay` is AdamW's, and `l2` is Adam's.
void adam_step(Launch launch, Vector<float> weight, Vector<float> gradient, Vector<float> mean,
               Vector<float> squared_sum, Vector<const float> rate, Ids step, float decay,
               float l2);

// Row i has every id in ids[i] other than `ignore_index` as a target, and weight[i] scales its
// gradient.
struct Targets {
  Matrix<const Index> ids;
  Index ignore_index;
  Vector<const float> weight;
  float smoothing;
  // If given, row i's only classes are its targets and those c that have members[c][sets[i]].
  Ids sets;
  Matrix<const bool> members;
};

// Per row: the unweighted loss summed over its targets, and the log-sum-exp of its scores.
struct RowLosses {
  Vector<float> loss;
  Vector<float> log_sum_exp;
};

// ids[offsets[i]:offsets[i + 1]] belong to query i.
struct Ragged {
  Ids offsets;
  Ids ids;
};

// A candidate's score gains its bias. It is excluded where `allowed` is false or it is known.
struct Filter {
  Vector<const float> bias;
  Vector<const bool> allowed;
  Ragged known;
};

#ifdef KG_CUDA

// The GPU leaves products to cuBLAS, so these kernels take a block of precomputed scores.

// Given `target_gradients`, scratch in the shape of the targets, the scores are overwritten with
// their gradient.
void softmax_float32(Launch launch, Output scores, Vector<const float> bias, Targets targets,
                     RowLosses losses, Output target_gradients);
void softmax_bfloat16(Launch launch, Matrix<Bfloat16> scores, Vector<const float> bias,
                      Targets targets, RowLosses losses, Output target_gradients);
// These two overwrite `scores`, whose rows are the queries from `first_query` on.
void rank_scores(Launch launch, Output scores, Index first_query, Filter filter, Ragged targets,
                 Vector<double> ranks);
// Given `chunk_keys`, scratch of [queries, chunks * k], each chunk of candidates has its own block.
void best_scores(Launch launch, Output scores, Index first_query, Filter filter,
                 Matrix<Index> chunk_keys, Matrix<Index> keys);
// The whole top-k of a few queries in one call: products, selection and split_keys. `workspace` is
// [queries, chunk_count * k + ceil(candidates / 2)].
void top_k_by_dots(Launch launch, Input query, Input candidates, Filter filter, Index chunk_count,
                   Matrix<Index> workspace, Output best_scores, Matrix<Index> best_ids);

// Rounds x, and pads it with zeros to a multiple of 8 columns. With a `term_count` of 6, a row is
// that many such parts, and the product of a left and a right operand has the precision of float32.
void to_bfloat16(Launch launch, Input x, Index term_count, bool is_right, Matrix<Bfloat16> out);
// Copies `ids` for torch to index with. An id outside [0, limit) is recorded, and becomes 0.
void sanitize_ids(Launch launch, Ids ids, Index limit, Vector<Index> out);
// These three accumulate atomically, so other streams may add to the same result concurrently. For
// column sums, the rows of `x` are padded to a multiple of 8 columns, and aligned.
void add_atomically(Launch launch, Input x, Output out);
void column_sums_float32(Launch launch, Input x, Vector<float> sums);
void column_sums_bfloat16(Launch launch, Matrix<const Bfloat16> x, Vector<float> sums);

// The negative L1 distances to the columns of `transposed_candidates`.
void manhattan_scores(Launch launch, Input query, Input transposed_candidates, Output scores);

// Empty if the driver and a device are usable.
std::string why_no_device();
// Where a device keeps its Faults. take_faults waits for the stream, then reads and clears them.
// During a capture it cannot wait, and gives zeros.
std::uintptr_t fault_address(int device);
std::tuple<Index, Index, Index> take_faults(Launch launch);

#else

// A matrix, or the transpose of the one that is stored.
struct Operand {
  Input stored;
  bool transposed = false;

  Index rows() const { return transposed ? stored.columns : stored.rows; }
  Index columns() const { return transposed ? stored.rows : stored.columns; }
  Operand block(Index row, Index column, Index height, Index width) const {
    return {transposed ? stored.block(column, row, width, height)
                       : stored.block(row, column, height, width),
            transposed};
  }
};

// Absent gradients are not computed. `accumulate` adds to `weight` and `bias`.
struct Gradients {
  Output query;
  Output weight;
  Vector<float> bias;
  bool accumulate;
};

// With `per_target` above zero, small entries of the softmax gradient are sampled, without bias.
struct Sampling {
  float per_target;
  Ids seed;
  Index stream;
};

// `fast` allows 16-bit products. out (+)= left @ right
void matmul(Launch launch, Operand left, Operand right, Output out, bool accumulate, bool fast);
void softmax_loss(Launch launch, Input query, Input weight, Vector<const float> bias,
                  Targets targets, RowLosses losses, Gradients gradients, Sampling sampling,
                  bool fast);
// Scores are products, or negative L1 distances. Without candidates, `query` holds precomputed
// scores.
void filtered_rank(Launch launch, Input query, Input candidates, bool manhattan, Filter filter,
                   Ragged targets, Vector<double> ranks);
// Fills each row of `keys` with its best candidates' sort keys (sort_key.h), best first.
void top_k(Launch launch, Input query, Input candidates, bool manhattan, Filter filter,
           Matrix<Index> keys);

#endif

}  // namespace kgfast
