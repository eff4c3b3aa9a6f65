// Scratch memory and the cache size that determines block sizes.
#pragma once

#include <sys/mman.h>
#include <unistd.h>

#include <cstdlib>
#include <memory>
#include <new>

#include "common/views.h"

namespace kgfast {

// Faulting in fresh memory 4 KiB at a time can cost as much as a product that fills it.
template <class T>
void prefer_huge_pages([[maybe_unused]] T* data, [[maybe_unused]] Index size) {
#ifdef MADV_HUGEPAGE
  constexpr Index kHugePage = 2 << 20;
  const Index begin = round_up(reinterpret_cast<Index>(data), kHugePage);
  const Index end = reinterpret_cast<Index>(data + size) / kHugePage * kHugePage;
  if (begin < end) madvise(reinterpret_cast<void*>(begin), end - begin, MADV_HUGEPAGE);
#endif
}

struct Free {
  void operator()(void* data) const { std::free(data); }
};

// Large blocks from calloc cost nothing until they are touched.
template <class T>
std::unique_ptr<T, Free> allocate_zeros(Index size) {
  std::unique_ptr<T, Free> data(static_cast<T*>(std::calloc(size + 1, sizeof(T))));
  if (!data) throw std::bad_alloc();
  return data;
}

// Uninitialised, cache-aligned floats. Growing drops the contents.
class Buffer {
 public:
  float* reserve(Index size) {
    if (size > size_) {
      data_.reset(static_cast<float*>(std::aligned_alloc(64, round_up(size * 4, 64))));
      size_ = data_ ? size : 0;
      if (!data_) throw std::bad_alloc();
      prefer_huge_pages(data_.get(), size);
    }
    return data_.get();
  }

  // Rows lie an odd number of cache lines apart, so that a column spreads over all cache sets.
  Output matrix(Index rows, Index columns) {
    const Index stride = (ceil_div(columns, 16) | 1) * 16;
    return {reserve(rows * stride), rows, columns, stride};
  }

 private:
  std::unique_ptr<float, Free> data_;
  Index size_ = 0;
};

// How many 32-bit words of a packed operand stay in one core's level 2 cache beside the rest.
inline Index get_cache_words() {
#ifdef _SC_LEVEL2_CACHE_SIZE
  static const Index bytes = sysconf(_SC_LEVEL2_CACHE_SIZE);
#else
  constexpr Index bytes = 0;
#endif
  return max<Index>(bytes, 512 << 10) / 8;
}

}  // namespace kgfast
