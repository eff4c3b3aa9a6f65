// One Python module per back end. Separate shared objects keep the linker from giving an old
// processor an inline function that was compiled for a newer one.
#include "common/casters.h"
#ifndef KG_CUDA
#include "cpu/processor.h"
#endif

PYBIND11_MODULE(kernels, module) {
#define KG_KERNEL(name) \
  module.def(#name, &kgfast::name, pybind11::call_guard<pybind11::gil_scoped_release>())
  KG_KERNEL(look_up);
  KG_KERNEL(look_up_backward);
  KG_KERNEL(activate);
  KG_KERNEL(activate_backward);
  KG_KERNEL(gru_cell);
  KG_KERNEL(gru_cell_backward);
  KG_KERNEL(lstm_cell);
  KG_KERNEL(lstm_cell_backward);
  KG_KERNEL(complex_product);
  KG_KERNEL(cubic_penalty);
  KG_KERNEL(target_weights);
  KG_KERNEL(split_keys);
  KG_KERNEL(prepare_row_weights);
  KG_KERNEL(reduce_losses);
  KG_KERNEL(scale_unless_one);
  KG_KERNEL(sgd_step);
  KG_KERNEL(adagrad_step);
  KG_KERNEL(adam_step);
  KG_KERNEL(fill_aliases);
  KG_KERNEL(fill_bias_tables);
  KG_KERNEL(random_walk);
  KG_KERNEL(skipgram);
  KG_KERNEL(sum_neighbours);
  KG_KERNEL(edge_dots);
  KG_KERNEL(select_senders);
  KG_KERNEL(mark_receivers);
  KG_KERNEL(count_bits);
  KG_KERNEL(list_nodes);
  KG_KERNEL(propagate);
  KG_KERNEL(propagate_backward);
  KG_KERNEL(grouped_matmul);
  KG_KERNEL(grouped_outer);
  KG_KERNEL(mix_bases);
  KG_KERNEL(mix_bases_backward);
  KG_KERNEL(row_step);
  KG_KERNEL(margin_loss);
  KG_KERNEL(margin_steps);
  KG_KERNEL(description_pool);
  KG_KERNEL(description_pool_backward);
#ifdef KG_CUDA
  KG_KERNEL(manhattan_scores);
  KG_KERNEL(scatter_seeds);
  KG_KERNEL(run_sweeps);
  KG_KERNEL(gather_scores);
  KG_KERNEL(to_bfloat16);
  KG_KERNEL(sanitize_ids);
  KG_KERNEL(add_atomically);
  KG_KERNEL(column_sums_float32);
  KG_KERNEL(column_sums_bfloat16);
  KG_KERNEL(softmax_float32);
  KG_KERNEL(softmax_bfloat16);
  KG_KERNEL(rank_scores);
  KG_KERNEL(best_scores);
  KG_KERNEL(top_k_by_dots);
  KG_KERNEL(why_no_device);
  KG_KERNEL(fault_address);
  KG_KERNEL(take_faults);
#else
  KG_KERNEL(matmul);
  KG_KERNEL(softmax_loss);
  KG_KERNEL(filtered_rank);
  KG_KERNEL(top_k);
  KG_KERNEL(drop);
  KG_KERNEL(convolve);
  KG_KERNEL(convolve_backward);
  KG_KERNEL(batch_norm);
  KG_KERNEL(batch_norm_backward);
  KG_KERNEL(compress_rows);
  KG_KERNEL(number_pairs);
  KG_KERNEL(update_nodes);
  KG_KERNEL(update_nodes_backward);
  KG_KERNEL(reverse_edges);
  KG_KERNEL(rwr_sweep);
  KG_KERNEL(rwr_push);
  KG_KERNEL(path_walk);
  KG_KERNEL(path_scores);
  KG_KERNEL(path_examples);
  KG_KERNEL(find_paths);
  module.def("can_run", &kgfast::can_run);
#endif
}
