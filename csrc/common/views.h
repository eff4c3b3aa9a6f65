// Typed views of tensors. They own nothing; an absent (None) tensor has a null `data`.
#pragma once

#include <cstdint>

#ifdef __CUDACC__
#define KG_HOST_DEVICE __host__ __device__
#define KG_DEVICE __device__
#else
#define KG_HOST_DEVICE
#define KG_DEVICE
#endif

#define KG_ALWAYS_INLINE inline __attribute__((always_inline))

namespace kgfast {

using Index = std::int64_t;

struct Bfloat16 {
  std::uint16_t bits;
};

template <class T>
KG_HOST_DEVICE constexpr T min(T a, T b) {
  return b < a ? b : a;
}

template <class T>
KG_HOST_DEVICE constexpr T max(T a, T b) {
  return b > a ? b : a;
}

KG_HOST_DEVICE constexpr Index ceil_div(Index a, Index b) { return (a + b - 1) / b; }
KG_HOST_DEVICE constexpr Index round_up(Index a, Index b) { return ceil_div(a, b) * b; }

// Prefetches an address, which need not be valid.
KG_HOST_DEVICE inline void prefetch_read([[maybe_unused]] const void* address) {
#ifndef __CUDA_ARCH__
  __builtin_prefetch(address);
  asm volatile("");  // or gcc finds that the caller has no effect, and drops the call
#endif
}

KG_HOST_DEVICE inline void prefetch(const float* from, Index size) {
  for (Index i = 0; i < size; i += 16) prefetch_read(from + i);
}

// Contiguous elements.
template <class T>
struct Vector {
  T* data = nullptr;
  Index size = 0;

  KG_HOST_DEVICE T& operator[](Index i) const { return data[i]; }
  KG_HOST_DEVICE explicit operator bool() const { return data != nullptr; }
  KG_HOST_DEVICE Vector slice(Index first, Index count) const { return {data + first, count}; }
  KG_HOST_DEVICE Vector<const T> view() const { return {data, size}; }
};

// Contiguous rows that lie `stride` elements apart.
template <class T>
struct Matrix {
  T* data = nullptr;
  Index rows = 0;
  Index columns = 0;
  Index stride = 0;

  KG_HOST_DEVICE T* operator[](Index row) const { return data + row * stride; }
  KG_HOST_DEVICE explicit operator bool() const { return data != nullptr; }
  KG_HOST_DEVICE Matrix block(Index row, Index column, Index height, Index width) const {
    return {data + row * stride + column, height, width, stride};
  }
  KG_HOST_DEVICE Matrix slice(Index row, Index height) const {
    return block(row, 0, height, columns);
  }
  KG_HOST_DEVICE Matrix<const T> view() const { return {data, rows, columns, stride}; }
};

using Ids = Vector<const Index>;
using Input = Matrix<const float>;
using Output = Matrix<float>;

// Prefetches the row that a loop over `ids` reads six iterations later. Its id need not be valid.
template <class T>
KG_HOST_DEVICE void prefetch_ahead(Matrix<T> table, Ids ids, Index index) {
  if (table && index + 6 < ids.size && ids[index + 6] >= 0)
    prefetch(table[ids[index + 6] & INT32_MAX], min<Index>(table.columns + 15, 128));
}

}  // namespace kgfast
