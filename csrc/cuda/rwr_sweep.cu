// The sweeps of cpu/rwr_sweep.cpp, in place: a row reads each source's old or new score, whichever
// is there. The error bound holds for any such mixture.
#include "cuda/edges.h"

namespace kgfast {

enum TotalIndex { kRestartMass, kMass, kChange, kTotalCount };

void scatter_seeds(Launch launch, Ragged seeds, Vector<const float> weights, Index first_set,
                   Index set_count, Nodes node_rows, Output start) {
  const Faults faults = launch.faults;
  for_each_row(launch, set_count, 1, [=] KG_DEVICE(ThreadGroup group, Index set) {
    const Span span = faults.span(seeds.offsets, first_set + set, seeds.ids.size);
    group.for_each(span.end - span.begin, [=](Index i) {
      const Index node = seeds.ids[span.begin + i];
      if (faults.check_range(node, node_rows.size) &&
          faults.check_range(node_rows[node], start.rows)) {
        atomic_add(start[node_rows[node]] + set, weights[span.begin + i]);
      }
    });
  });
}

// A thread takes kWidth sets of every `lane_count`-th row.
template <int kWidth>
void update_rows(Launch launch, Edges edges, Vector<const float> divisors, double restart,
                 SweepState state) {
  constexpr Index kResidentThreads = 1 << 18;
  const Faults faults = launch.faults;
  const Index row_count = state.start.rows, set_count = state.start.columns;
  const Index group_count = set_count / kWidth;
  const Index lane_count = min(row_count, ceil_div(kResidentThreads, group_count));
  const auto damping = static_cast<float>(1 - restart);
  for_each_item(launch, lane_count * group_count, [=] KG_DEVICE(Index item) {
    const Index lane = item / group_count, first_set = item % group_count * kWidth;
    double totals[kTotalCount][kWidth] = {};
    for (Index row = lane; row < row_count; row += lane_count) {
      Columns<kWidth> source_sums;
      if (row < state.hub_sums.rows) {
        for (int i = 0; i < kWidth; ++i) {
          source_sums.at[i] = static_cast<float>(state.hub_sums[row][first_set + i]);
          state.hub_sums[row][first_set + i] = 0;
        }
      } else {
        const Span span = edges.get_span(faults, row);
        source_sums = sum_sources<kWidth>(faults, edges, span, state.messages.view(), first_set);
      }
      const Columns<kWidth> start = load_columns<kWidth>(state.start[row] + first_set);
      Columns<kWidth> messages = load_columns<kWidth>(state.messages[row] + first_set);
      const float divisor = max(divisors[row], 1.0f);
      const double restart_fraction = divisors[row] > 0 ? 1 - double{damping} : 1.0;
      for (int i = 0; i < kWidth; ++i) {
        const auto restart_mass = static_cast<float>(state.totals[kRestartMass][first_set + i]);
        const float score = damping * source_sums.at[i] + restart_mass * start.at[i];
        const float previous = messages.at[i];
        messages.at[i] = score / divisor;
        totals[kRestartMass][i] += restart_fraction * score;
        totals[kMass][i] += score;
        totals[kChange][i] += fabsf(messages.at[i] - previous) * divisor;
      }
      *reinterpret_cast<Columns<kWidth>*>(state.messages[row] + first_set) = messages;
    }
    double* partial = state.partial_totals[lane % state.partial_totals.rows] + first_set;
    for (int total = 0; total < kTotalCount; ++total) {
      for (int i = 0; i < kWidth; ++i) {
        atomic_add(partial + total * set_count + i, totals[total][i]);
      }
    }
  });
}

// Sums and clears the partial totals, with a warp for each total of each set.
void reduce_totals(Launch launch, SweepState state) {
  const Index set_count = state.totals.columns;
  launch_warps(launch, kTotalCount * set_count, [=] KG_DEVICE(Index column) {
    double total = 0;
    for (Index row = get_lane_id(); row < state.partial_totals.rows; row += kWarpSize) {
      total += state.partial_totals[row][column];
      state.partial_totals[row][column] = 0;
    }
    total = reduce_warp_sum(total);
    if (get_lane_id() == 0) state.totals[column / set_count][column % set_count] = total;
  });
}

template <int kWidth>
void run_sweep(Launch launch, Edges edges, Edges hub_edges, Vector<const float> divisors,
               double restart, SweepState state) {
  add_neighbours<kWidth>(launch, hub_edges, state.messages.view(), state.hub_sums);
  update_rows<kWidth>(launch, edges, divisors, restart, state);
  reduce_totals(launch, state);
}

void run_sweeps(Launch launch, Edges edges, Edges hub_edges, Vector<const float> divisors,
                double restart, SweepState state, Index sweep_count) {
  check_offsets(launch, hub_edges.offsets, hub_edges.neighbours.size);
  const auto sweep = state.start.columns % 4 == 0 ? run_sweep<4> : run_sweep<1>;
  for (Index i = 0; i < sweep_count; ++i) sweep(launch, edges, hub_edges, divisors, restart, state);
}

void gather_scores(Launch launch, Vector<const float> divisors, Nodes node_rows, SweepState state,
                   Output scores) {
  const Faults faults = launch.faults;
  const Index node_count = scores.columns;
  for_each_item(launch, ceil_div(scores.rows, kPack) * node_count, [=] KG_DEVICE(Index item) {
    const Index node = item % node_count, first_set = item / node_count * kPack;
    const Index row = node_rows[node];
    if (!faults.check_range(row, divisors.size)) return;
    const Pack<float> messages = load_pack(state.messages[row], first_set, scores.rows, 0);
    const float divisor = max(divisors[row], 1.0f);
    for (int i = 0; i < kPack; ++i) {
      if (first_set + i >= scores.rows) break;
      const auto mass = static_cast<float>(state.totals[kMass][first_set + i]);
      scores[first_set + i][node] = mass > 0 ? messages.at[i] * divisor / mass : 0;
    }
  });
}

}  // namespace kgfast
