// Partitions a graph among threads, and validates all of it so that later loops need no checks.
#pragma once

#include "common/graph_kernels.h"
#include "cpu/thread_group.h"

namespace kgfast {

// One part's range of rows, balanced by their entries. A row itself costs about as much as eight.
// Whatever the offsets hold, the parts lie within the rows and cover them.
inline Span split_rows(Ids offsets, Index part, Index parts) {
  const auto work = [&](Index row) { return static_cast<double>(offsets[row]) + 8.0 * row; };
  const auto find_boundary = [&](Index boundary) {
    Index row = 0;
    for (Index size = offsets.size; size > 1 && boundary > 0; size -= size / 2) {
      if (work(row + size / 2) * parts <= work(offsets.size - 1) * boundary) row += size / 2;
    }
    return boundary == parts ? offsets.size - 1 : row;
  };
  return {find_boundary(part), find_boundary(part + 1)};
}

inline bool validate_ids(Launch launch, Nodes ids, Index limit) {
  const Index parts = count_parts(launch, ids.size / 4);
  parallel_parts(launch, parts, [&](Index part) {
    const Span span = split_range(ids.size, part, parts);
    std::uint32_t max_id = 0;  // unsigned, so a negative id is the highest of all
    for (Index i = span.begin; i < span.end; ++i) max_id = max<std::uint32_t>(max_id, ids[i]);
    if (span.begin < span.end) launch.faults.check_range(static_cast<Node>(max_id), limit);
  });
  return !launch.faults.any();
}

// Whether they rise from 0 to `size`.
inline bool validate_offsets(Faults faults, Ids offsets, Index size) {
  if (offsets.size < 2) return !faults.any();
  int is_invalid = offsets[0] != 0 || offsets[offsets.size - 1] != size;
#pragma omp simd reduction(| : is_invalid)
  for (Index i = 1; i < offsets.size; ++i) is_invalid |= offsets[i - 1] > offsets[i];
  // The slower loop only records which offset is invalid.
  for (Index i = 0; is_invalid && i + 1 < offsets.size; ++i) faults.span(offsets, i, size);
  return !faults.any();
}

inline bool validate(Launch launch, Edges edges, Index limit) {
  return validate_offsets(launch.faults, edges.offsets, edges.neighbours.size) &&
         validate_ids(launch, edges.neighbours, limit);
}

}  // namespace kgfast
