// On the GPU a row's ThreadGroup is one thread block; cpu/thread_group.h has the same interface.
// All its threads must reach the same reductions and barriers, so a kernel branches only on
// block-uniform values.
#pragma once

#include "cuda/platform.h"

namespace kgfast {

// How many elements of a flat array make one row.
constexpr Index kChunkSize = 8 * kBlockSize;

struct ThreadGroup {
  // Element i always goes to the same thread.
  template <class Body>
  KG_DEVICE void for_each(Index count, Body body) const {
    for (Index i = get_thread_rank(); i < count; i += kBlockSize) body(i);
  }

  template <class T, class Term>
  KG_DEVICE T sum(Index count, Term term) const {
    T partial_sum = 0;
#pragma unroll 8  // so that several loads are in flight
    for (Index i = get_thread_rank(); i < count; i += kBlockSize) partial_sum += term(i);
    return reduce_sum(partial_sum);
  }

  template <class T>
  KG_DEVICE T reduce_sum(T value) const {
    return reduce_block(value, [](T a, T b) { return a + b; });
  }

  template <class T>
  KG_DEVICE T reduce_max(T value) const {
    return reduce_block(value, [](T a, T b) { return max(a, b); });
  }

  KG_DEVICE bool is_all_zero(const float* values, Index count) const {
    return sum<int>(count, [=](Index i) { return values[i] != 0; }) == 0;
  }

  KG_DEVICE bool is_leader() const { return get_thread_rank() == 0; }
  KG_DEVICE void sync() const { sync_block(); }
  KG_DEVICE void add(float* to, float value) const { atomic_add(to, value); }
};

template <class Body>
struct WithThreadGroup {
  Body body;
  KG_DEVICE void operator()(Index row) const { body(ThreadGroup{}, row); }
};

template <class Body>
void for_each_row(Launch launch, Index rows, Index /*width*/, Body body) {
  launch_blocks(launch, rows, WithThreadGroup<Body>{body});
}

template <class Body>
struct OnePerThread {
  Index count;
  Body body;
  KG_DEVICE void operator()(Index block) const {
    const Index item = block * kBlockSize + get_thread_rank();
    if (item < count) body(item);
  }
};

template <class Body>
void for_each_item(Launch launch, Index count, Body body) {
  launch_blocks(launch, ceil_div(count, kBlockSize), OnePerThread<Body>{count, body});
}

struct IdPartition {
  KG_DEVICE bool owns(Index) const { return true; }
};

template <class Body>
struct WithIdPartition {
  Body body;
  KG_DEVICE void operator()(Index row) const { body(ThreadGroup{}, IdPartition{}, row); }
};

template <class Body>
void for_each_partitioned_row(Launch launch, Index rows, Index /*width*/, Body body) {
  launch_blocks(launch, rows, WithIdPartition<Body>{body});
}

// Rows with equal ids run at once here, which is why `add` is atomic.
template <class Body>
void for_each_id(Launch launch, Ids ids, Index width, Body body) {
  for_each_row(launch, ids.size, width, body);
}

}  // namespace kgfast
