// Replaces csrc/cuda/platform.h, so that the CUDA kernels' own source runs on the CPU.
//
// Each thread of a block is a fiber that runs alone until its next barrier, in an order that flips
// from row to row. A missing barrier therefore gives a wrong result on every run, and a barrier
// that only some threads reach raises an error.
#pragma once

#include <ucontext.h>

#include <cmath>
#include <functional>
#include <stdexcept>
#include <utility>
#include <vector>

#include "common/kernels.h"

namespace kgfast {

// Small and odd, so that short rows wrap around and leave a tail.
constexpr int kBlockSize = 5;

struct Block {
  ucontext_t scheduler, fibers[kBlockSize];
  std::function<void()> body;
  int rank, finished;
};
inline Block block;

inline int get_thread_rank() { return block.rank; }
inline void sync_block() { swapcontext(&block.fibers[block.rank], &block.scheduler); }
template <class T>
void atomic_add(T* to, T value) {
  *to += value;
}
inline void atomic_or(std::int32_t* to, std::uint32_t bits) { *to |= bits; }
inline void atomic_max(float* to, float value) {
  if (value > *to || value != value) *to = value;
}

template <class T, class Combine>
T reduce_block(T value, Combine combine) {
  static T values[kBlockSize];
  values[get_thread_rank()] = value;
  sync_block();
  value = values[0];
  for (int rank = 1; rank < kBlockSize; ++rank) value = combine(value, values[rank]);
  sync_block();
  return value;
}

inline void run_fiber() {
  block.body();
  ++block.finished;
}

template <class Body>
void launch_blocks(Launch, Index rows, Body body) {
  constexpr Index kStack = 1 << 16;
  static std::vector<char> stacks(kBlockSize * kStack);
  for (Index row = 0; row < rows; ++row) {
    block.body = [&] { body(row); };
    block.finished = 0;
    for (int rank = 0; rank < kBlockSize; ++rank) {
      ucontext_t& fiber = block.fibers[rank];
      getcontext(&fiber);
      fiber.uc_stack.ss_sp = &stacks[rank * kStack];
      fiber.uc_stack.ss_size = kStack;
      fiber.uc_link = &block.scheduler;
      makecontext(&fiber, run_fiber, 0);
    }
    while (block.finished == 0) {
      for (int turn = 0; turn < kBlockSize; ++turn) {
        block.rank = row % 2 ? kBlockSize - 1 - turn : turn;
        swapcontext(&block.scheduler, &block.fibers[block.rank]);
      }
    }
    if (block.finished != kBlockSize) throw std::logic_error("threads disagree about a barrier");
  }
}

// A simulated block is one warp.
constexpr int kWarpSize = kBlockSize;
inline int get_lane_id() { return get_thread_rank(); }
template <class T>
T reduce_warp_sum(T value) {
  return reduce_block(value, std::plus<>());
}
inline float fast_exp(float x) { return std::exp(x); }
inline float load_from_l2(const float* from) { return *from; }

template <class Body>
void launch_warps(Launch launch, Index rows, Body body) {
  launch_blocks(launch, rows, body);
}

}  // namespace kgfast
