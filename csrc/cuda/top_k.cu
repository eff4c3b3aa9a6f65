#include "common/sort_key.h"
#include "cuda/filter.h"

namespace kgfast {

// Fills `keys` with the group's largest keys in descending order. `find_best_below(limit)` gives
// the calling thread's largest key below `limit`. Only the winner of a round searches again.
template <class Search>
KG_DEVICE void select_best_keys(ThreadGroup group, Search find_best_below, Vector<Index> keys) {
  Index thread_best = find_best_below(INT64_MAX);
  for (Index position = 0; position < keys.size; ++position) {
    const Index winner = group.reduce_max(thread_best);
    if (group.is_leader()) keys[position] = winner;
    if (thread_best == winner && winner != kNoCandidate) thread_best = find_best_below(winner);
  }
}

// One block for each chunk of each query's candidates. Chunks are contiguous in `chunk_keys`.
void select_in_chunks(Launch launch, Output scores, Index first_query, Filter filter,
                      Index chunk_count, Matrix<Index> chunk_keys) {
  const Faults faults = launch.faults;
  const Index candidate_count = scores.columns, k = chunk_keys.columns / chunk_count;
  const Index chunk_size = round_up(ceil_div(candidate_count, chunk_count), kPack);
  for_each_row(
      launch, scores.rows * chunk_count, chunk_size, [=] KG_DEVICE(ThreadGroup group, Index item) {
        const Index row = item / chunk_count, chunk_index = item % chunk_count;
        const Span chunk{min(chunk_index * chunk_size, candidate_count),
                         min((chunk_index + 1) * chunk_size, candidate_count)};
        float* values = scores[row];
        apply_filter(group, faults, filter, first_query + row, values, candidate_count, chunk);
        const auto find_best_below = [=](Index limit) {
          Index best = kNoCandidate;
          for_each_pack(group, chunk, [&](Index first) {
            const Pack<float> pack = load_pack(values, first, chunk.end, NAN);
            for (int i = 0; i < kPack; ++i) {
              const Index key = sort_key(pack.at[i], first + i);
              if (pack.at[i] == pack.at[i] && key < limit) best = max(best, key);
            }
          });
          return best;
        };
        select_best_keys(group, find_best_below, {chunk_keys[row] + chunk_index * k, k});
      });
}

// Given `scores`, it also splits the keys into those and ids.
void merge_chunks(Launch launch, Matrix<Index> chunk_keys, Matrix<Index> keys, Output scores) {
  for_each_row(launch, keys.rows, chunk_keys.columns, [=] KG_DEVICE(ThreadGroup group, Index row) {
    const auto find_best_below = [=](Index limit) {
      Index best = kNoCandidate;
      group.for_each(chunk_keys.columns, [&](Index i) {
        const Index key = chunk_keys[row][i];
        if (key < limit) best = max(best, key);
      });
      return best;
    };
    select_best_keys(group, find_best_below, {keys[row], keys.columns});
    if (!scores) return;
    group.sync();
    group.for_each(keys.columns,
                   [=](Index i) { split_key(keys[row][i], -INFINITY, scores[row][i]); });
  });
}

void best_scores(Launch launch, Output scores, Index first_query, Filter filter,
                 Matrix<Index> chunk_keys, Matrix<Index> keys) {
  const Matrix<Index> block_keys = keys.slice(first_query, scores.rows);
  if (!chunk_keys) return select_in_chunks(launch, scores, first_query, filter, 1, block_keys);
  const Index chunk_count = chunk_keys.columns / keys.columns;
  select_in_chunks(launch, scores, first_query, filter, chunk_count, chunk_keys);
  merge_chunks(launch, chunk_keys, block_keys, {});
}

// scores = query @ candidates.T, with a warp for each candidate.
void compute_dot_scores(Launch launch, Input query, Input candidates, Output scores) {
  const Index width = query.columns;
  launch_warps(launch, candidates.rows, [=] KG_DEVICE(Index id) {
    for (Index row = 0; row < query.rows; ++row) {
      float total = 0;
      for (Index first = get_lane_id() * kPack; first < width; first += kWarpSize * kPack) {
        const Pack<float> left = load_pack(query[row], first, width, 0);
        const Pack<float> right = load_pack(candidates[id], first, width, 0);
        for (int i = 0; i < kPack; ++i) total = fmaf(left.at[i], right.at[i], total);
      }
      total = reduce_warp_sum(total);
      if (get_lane_id() == 0) scores[row][id] = total;
    }
  });
}

void top_k_by_dots(Launch launch, Input query, Input candidates, Filter filter, Index chunk_count,
                   Matrix<Index> workspace, Output best_scores, Matrix<Index> best_ids) {
  const Index key_count = chunk_count * best_ids.columns;
  const Matrix<Index> chunk_keys =
      workspace.block(0, workspace.columns - key_count, query.rows, key_count);
  const Output scores{reinterpret_cast<float*>(workspace.data), query.rows, candidates.rows,
                      2 * workspace.stride};
  compute_dot_scores(launch, query, candidates, scores);
  select_in_chunks(launch, scores, 0, filter, chunk_count, chunk_keys);
  merge_chunks(launch, chunk_keys, best_ids, best_scores);
}

}  // namespace kgfast
