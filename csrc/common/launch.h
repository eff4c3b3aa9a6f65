// A kernel's launch context, and the fault record through which it reports invalid input.
#pragma once

#include <cfloat>

#include "common/views.h"

namespace kgfast {

struct Span {
  Index begin, end;
};

// Three words (kind, value, limit) in the kernel's own memory space. A kernel records the first
// invalid input here and skips it; Python raises the exception. Kinds match
// kgfast/ops/backends/base.py.
struct Faults {
  enum Kind : Index {
    kBadIndex = 1,
    kBadOffset = 2,
    kNotFinite = 3,
    kBadWeight = 4,
    kUnsorted = 5
  };

  Index* words;

  KG_HOST_DEVICE void record(Kind kind, Index value = 0, Index limit = 0) const {
#ifdef __CUDA_ARCH__
    const bool first = atomicCAS(reinterpret_cast<unsigned long long*>(words), 0ull,
                                 static_cast<unsigned long long>(kind)) == 0;
#else
    const bool first = __sync_bool_compare_and_swap(words, Index{0}, Index{kind});
#endif
    if (first) {
      words[1] = value;
      words[2] = limit;
    }
  }

  KG_HOST_DEVICE bool check_range(Index id, Index limit) const {
    if (id >= 0 && id < limit) return true;
    record(kBadIndex, id, limit);
    return false;
  }

  KG_HOST_DEVICE bool check_weight(float weight) const {
    if (weight >= 0 && weight <= FLT_MAX) return true;
    record(kBadWeight);
    return false;
  }

  KG_HOST_DEVICE bool any() const { return words[0] != 0; }

  // The entries of one row of a ragged list with `size` entries; empty if its offsets are invalid.
  KG_HOST_DEVICE Span span(Ids offsets, Index row, Index size) const {
    const Index begin = offsets[row], end = offsets[row + 1];
    const bool bad_begin = begin < 0 || (row == 0 && begin != 0);
    const bool bad_end = end < begin || end > size || (row + 2 == offsets.size && end != size);
    if (!bad_begin && !bad_end) return {begin, end};
    record(kBadOffset, bad_begin ? begin : end, size);
    return {0, 0};
  }
};

struct Launch {
  Faults faults;
  int threads;   // CPU only
  int device;    // CUDA only
  void* stream;  // CUDA only
  // Long CPU kernels call this often, from any thread. After Ctrl-C it throws in the caller's.
  void (*check_interrupt)();
};

}  // namespace kgfast
