// Everything that needs nvcc or the CUDA runtime. tests/simulator replaces this one file, which
// lets the kernels run without a GPU.
#pragma once

#include <cuda_runtime.h>

#include <cub/block/block_reduce.cuh>
#include <stdexcept>
#include <string>

#include "common/kernels.h"

namespace kgfast {

constexpr int kBlockSize = 256, kWarpSize = 32;

inline void check(cudaError_t status) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // or the next launch would report it
  throw std::runtime_error(std::string("CUDA error: ") + cudaGetErrorString(status));
}

__device__ inline int get_thread_rank() { return threadIdx.x; }
__device__ inline void sync_block() { __syncthreads(); }
template <class T>
__device__ void atomic_add(T* to, T value) {
  atomicAdd(to, value);
}
__device__ inline void atomic_or(std::int32_t* to, std::uint32_t bits) {
  atomicOr(reinterpret_cast<unsigned*>(to), bits);
}
// Floats without a sign bit are ordered as signed integers, and the others as unsigned, reversed.
__device__ inline void atomic_max(float* to, float value) {
  if (value != value) value = __int_as_float(0x7fffffff);  // the NaN that wins both comparisons
  if (__float_as_int(value) >= 0) {
    atomicMax(reinterpret_cast<int*>(to), __float_as_int(value));
  } else {
    atomicMin(reinterpret_cast<unsigned*>(to), __float_as_uint(value));
  }
}
__device__ inline int get_lane_id() { return threadIdx.x % kWarpSize; }
// Bypasses the L1 cache, which is not coherent with other blocks' atomic updates.
__device__ inline float load_from_l2(const float* from) { return __ldcg(from); }

// Accurate to about 1 + |x| ulp, which is enough for a softmax's small terms.
__device__ inline float fast_exp(float x) { return __expf(x); }

// Every thread of the warp calls this and gets the result.
template <class T>
__device__ T reduce_warp_sum(T value) {
  for (int offset = kWarpSize / 2; offset > 0; offset /= 2)
    value += __shfl_xor_sync(~0u, value, offset);
  return value;
}

// Every thread of the block calls this and gets the result. It is also a barrier.
template <class T, class Combine>
__device__ T reduce_block(T value, Combine combine) {
  using Reduce = cub::BlockReduce<T, kBlockSize>;
  __shared__ typename Reduce::TempStorage scratch;
  __shared__ T result;
  value = Reduce(scratch).Reduce(value, combine);  // valid in thread 0 alone
  if (threadIdx.x == 0) result = value;
  __syncthreads();
  value = result;
  __syncthreads();  // the next call reuses both shared variables
  return value;
}

template <class Body>
__global__ void __launch_bounds__(kBlockSize) block_kernel(Index rows, Body body) {
  for (Index row = blockIdx.x; row < rows; row += gridDim.x) body(row);
}

// Runs body(row) in one block per row, on the launch's device and stream.
template <class Body>
void launch_blocks(Launch launch, Index rows, Body body) {
  if (rows == 0) return;
  check(cudaSetDevice(launch.device));
  const auto blocks = static_cast<unsigned>(min<Index>(rows, INT32_MAX));
  block_kernel<<<blocks, kBlockSize, 0, static_cast<cudaStream_t>(launch.stream)>>>(rows, body);
  check(cudaGetLastError());
}

template <class Body>
struct OnePerWarp {
  Index rows;
  Body body;
  __device__ void operator()(Index block) const {
    const Index row = block * (kBlockSize / kWarpSize) + threadIdx.x / kWarpSize;
    if (row < rows) body(row);
  }
};

// Runs body(row) in one warp per row.
template <class Body>
void launch_warps(Launch launch, Index rows, Body body) {
  launch_blocks(launch, ceil_div(rows, kBlockSize / kWarpSize), OnePerWarp<Body>{rows, body});
}

}  // namespace kgfast
