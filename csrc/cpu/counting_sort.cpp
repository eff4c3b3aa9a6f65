// Counting sorts for relational plans, where a comparison sort would cost more than the layer.
#include <algorithm>
#include <numeric>
#include <vector>

#include "common/graph_kernels.h"

namespace kgfast {
namespace {

// Fills `offsets` [groups + 1], and calls emit(position, i) for each of `keys` in stable order.
template <class Key, class Emit>
bool sort_by_key(Faults faults, Index count, Key key, Vector<Index> offsets, Emit emit) {
  std::fill_n(offsets.data, offsets.size, 0);
  for (Index i = 0; i < count; ++i) {
    if (!faults.check_range(key(i), offsets.size - 1)) return false;
    ++offsets[key(i)];
  }
  std::partial_sum(offsets.data, offsets.data + offsets.size, offsets.data);
  for (Index i = count - 1; i >= 0; --i) emit(--offsets[key(i)], i);
  return true;
}

}  // namespace

void compress_rows(Launch launch, Ids rows, Ids columns, Vector<const float> values,
                   Vector<Index> offsets, Vector<Node> sorted_columns,
                   Vector<float> sorted_values) {
  sort_by_key(
      launch.faults, rows.size, [=](Index i) { return rows[i]; }, offsets,
      [=](Index position, Index i) {
        sorted_columns[position] = static_cast<Node>(columns[i]);
        sorted_values[position] = values[i];
      });
}

Index number_pairs(Launch launch, Ids major, Ids minor, Index major_count, Index minor_count,
                   Vector<Index> keys, Vector<Index> pair_ids) {
  const Index count = major.size;
  std::vector<Index> offsets(max(major_count, minor_count) + 1), by_minor(count), order(count);
  const auto get_minor = [=](Index i) { return minor[i]; };
  const auto get_major = [&](Index i) { return major[by_minor[i]]; };
  if (!sort_by_key(launch.faults, count, get_minor, {offsets.data(), minor_count + 1},
                   [&](Index position, Index i) { by_minor[position] = i; }) ||
      !sort_by_key(launch.faults, count, get_major, {offsets.data(), major_count + 1},
                   [&](Index position, Index i) { order[position] = by_minor[i]; })) {
    return 0;
  }
  Index last_pair = -1, last_key = -1;
  for (const Index i : order) {
    const Index key = major[i] * minor_count + minor[i];
    last_pair += key != last_key;
    keys[last_pair] = last_key = key;
    pair_ids[i] = last_pair;
  }
  return last_pair + 1;
}

}  // namespace kgfast
