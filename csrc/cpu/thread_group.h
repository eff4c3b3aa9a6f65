// Parallel loops. On the CPU a row's ThreadGroup is the vector lanes of one thread; see
// cuda/thread_group.h.
#pragma once

#include <atomic>
#include <exception>
#include <utility>

#include "common/launch.h"
#include "cpu/openmp.h"
#include "cpu/simd.h"

namespace kgfast {

// Denormals cost a hundred cycles each on some x86 processors, and are common in softmax tails.
class FlushDenormals {
#ifdef __x86_64__
 public:
  FlushDenormals() { _mm_setcsr(saved_ | 0x8040); }
  ~FlushDenormals() { _mm_setcsr(saved_); }

 private:
  unsigned saved_ = _mm_getcsr();
#endif
};

// Runs body(part) for each part, and rethrows outside the OpenMP region what it throws.
template <class Body>
void parallel_parts(Launch launch, Index parts, Body body) {
  if (parts == 1) {  // setting up a region costs more than a small product
    [[maybe_unused]] const FlushDenormals flush;
    return body(0);
  }
  std::exception_ptr error;
  std::atomic<bool> has_failed = false;
  // The thread count stays constant: libgomp terminates the threads that a smaller region leaves
  // idle.
  run_parallel_region(launch.threads, [&] {
    for_each_assigned_part(parts, [&](Index part) {
      [[maybe_unused]] const FlushDenormals flush;
      try {
        body(part);
      } catch (...) {
        if (!has_failed.exchange(true)) error = std::current_exception();
      }
    });
  });
  if (error) std::rethrow_exception(error);
}

// Runs body(span) on chunks of `count` items, for work whose cost varies. Ctrl-C stops it.
template <class Body>
void parallel_chunks(Launch launch, Index count, Index chunk, Body body) {
  std::atomic<Index> next = 0;
  parallel_parts(launch, min<Index>(launch.threads, ceil_div(count, chunk)), [&](Index) {
    try {
      for (Index first; (first = next.fetch_add(chunk)) < count;) {
        body(Span{first, min(count, first + chunk)});
        launch.check_interrupt();
      }
    } catch (...) {
      next = count;
      throw;
    }
  });
}

// On the GPU each item has a thread of its own.
template <class Body>
void for_each_item(Launch launch, Index count, Body body) {
  parallel_chunks(launch, count, 1024, [&](Span span) {
    for (Index item = span.begin; item < span.end; ++item) body(item);
  });
}

// One part's range of `count` items, split at multiples of `step`.
inline Span split_range(Index count, Index part, Index parts, Index step = 1) {
  const Index steps = ceil_div(count, step);
  return {steps * part / parts * step, min(count, steps * (part + 1) / parts * step)};
}

// Waking a thread costs about as much as touching this many elements.
inline Index count_parts(Launch launch, Index elements) {
  return max<Index>(1, min<Index>(launch.threads, elements / 16384));
}

// How many elements of a flat array make one row.
constexpr Index kChunkSize = 512;

struct ThreadGroup {
  template <class Body>
  void for_each(Index count, Body body) const {
#pragma omp simd
    for (Index i = 0; i < count; ++i) body(i);
  }

  // gcc ends an OpenMP reduction with a chain of scalar additions, which is slow for short rows.
  template <class T, class Term>
  T sum(Index count, Term term) const {
    typedef T Wide __attribute__((vector_size(kLanes * sizeof(T))));
    Wide lane_sums{};
    Index i = 0;
    for (; i + kLanes <= count; i += kLanes) {
      T lanes[kLanes];
#pragma omp simd
      for (int lane = 0; lane < kLanes; ++lane) lanes[lane] = term(i + lane);
      Wide terms;
      std::memcpy(&terms, lanes, sizeof terms);
      lane_sums += terms;
    }
    T tail_sum = 0;
    for (; i < count; ++i) tail_sum += term(i);
    return sum_lanes(lane_sums) + tail_sum;
  }

  bool is_all_zero(const float* values, Index count) const {
    return values[0] == 0 && sum<int>(count, [=](Index i) { return values[i] != 0; }) == 0;
  }

  bool is_leader() const { return true; }
  void add(float* to, float value) const { *to += value; }
};

template <class Body>
void for_each_row(Launch launch, Index rows, Index width, Body body) {
  const Index parts = count_parts(launch, rows * width);
  parallel_parts(launch, parts, [&](Index part) {
    const Span span = split_range(rows, part, parts);
    for (Index row = span.begin; row < span.end; ++row) body(ThreadGroup{}, row);
  });
}

struct IdPartition {
  unsigned part = 0, parts = 1;
  bool owns(Index id) const { return static_cast<unsigned>(id) % parts == part; }
};

// Every thread visits every row in order, and adds only to the ids that it owns. So sums by id need
// no atomics, and are deterministic.
template <class Body>
void for_each_partitioned_row(Launch launch, Index rows, Index width, Body body) {
  const auto parts = static_cast<unsigned>(count_parts(launch, rows * width));
  parallel_parts(launch, parts, [&](Index part) {
    for (Index row = 0; row < rows; ++row)
      body(ThreadGroup{}, IdPartition{unsigned(part), parts}, row);
  });
}

template <class Body>
void for_each_id(Launch launch, Ids ids, Index width, Body body) {
  // Threads interleave rows and so contend for cache lines, which pays off only for large inputs.
  for_each_partitioned_row(launch, ids.size, width / 16,
                           [&](ThreadGroup group, IdPartition partition, Index row) {
                             if (partition.owns(ids[row])) body(group, row);
                           });
}

}  // namespace kgfast
