// Walker's alias method: a weighted draw from two random numbers and one table entry.
#pragma once

#include "common/graph_kernels.h"

namespace kgfast {

// Subnormal weights count as zero on every device, as they do in x86's flush-to-zero mode.
KG_HOST_DEVICE inline float flush_subnormal(float weight) { return weight >= FLT_MIN ? weight : 0; }

// An entry selects its own bucket with probability (low word) / 2^32, and otherwise the alias in
// its high word. If all weights are zero, that alias is -1.
KG_HOST_DEVICE inline Index follow_alias(Index entry, Index bucket, std::uint32_t random_bits) {
  return random_bits < static_cast<std::uint32_t>(entry) ? bucket : entry >> 32;
}

// Masses are integers, so that every device builds the same table. Two cursors, over the light and
// the heavy buckets, replace Vose's work lists.
KG_HOST_DEVICE inline void build_aliases(Faults faults, const float* weights, Index count,
                                         Index* table) {
  constexpr Index kOne = Index{1} << 32;
  double total = 0;
  Index heaviest = 0;
  for (Index i = 0; i < count; ++i) {
    if (!faults.check_weight(weights[i])) return;
    total += flush_subnormal(weights[i]);
    if (weights[i] > weights[heaviest]) heaviest = i;
  }
  const double scale = total > 0 ? static_cast<double>(count * kOne) / total : 0;
  const auto mass = [=](Index i) {
    return static_cast<Index>(flush_subnormal(weights[i]) * scale);
  };
  const auto find_next = [=](Index i, bool heavy) {
    while (++i < count && (mass(i) >= kOne) != heavy) {
    }
    return i;
  };
  // These defaults remain wherever rounding leaves a bucket without an alias.
  for (Index i = 0; i < count; ++i) {
    table[i] = mass(i) >= kOne ? i * kOne : (total > 0 ? heaviest : -1) * kOne + mass(i);
  }
  Index light = -1, heavy = find_next(-1, true);
  if (heavy == count) return;
  for (Index remaining = mass(heavy);;) {
    if (remaining >= kOne) {
      if ((light = find_next(light, false)) == count) return;
      table[light] = heavy * kOne + mass(light);
      remaining -= kOne - mass(light);
    } else {
      const Index donor = find_next(heavy, true);
      if (donor == count) return;
      table[heavy] = donor * kOne + remaining;
      remaining += mass(donor) - kOne;
      heavy = donor;
    }
  }
}

}  // namespace kgfast
