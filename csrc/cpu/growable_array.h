// Arrays for results whose size is not known in advance.
#pragma once

#include <algorithm>
#include <vector>

#include "common/path_kernels.h"
#include "cpu/memory.h"
#include "cpu/thread_group.h"

namespace kgfast {

// Unlike std::vector it does not initialize, so unused capacity commits no memory.
template <class T>
class GrowableArray {
 public:
  Index size = 0;

  T* data() const { return data_.get(); }
  T& operator[](Index i) const { return data()[i]; }

  // Where the next `count` elements go. The caller then adds to `size`.
  T* reserve_tail(Index count) {
    if (size + count > capacity_) grow(max<Index>(64, 2 * (size + count)));
    return data() + size;
  }
  void push(T value) { *reserve_tail(1) = value, ++size; }
  void append(const T* from, Index count) {
    std::copy_n(from, count, reserve_tail(count)), size += count;
  }

  void extend_to(Index new_size, Index expected) {
    if (new_size > capacity_) grow(2 * max(new_size, min(expected, kMaxEstimate)));
    size = new_size;
  }

  OwnedArray<T> release() {
    reserve_tail(1);
    return {std::shared_ptr<T>(data_.release(), Free{}), size};
  }

 private:
  static constexpr Index kMaxEstimate = 1 << 27;

  void grow(Index capacity) {
    T* moved = static_cast<T*>(std::realloc(data(), capacity * sizeof(T)));
    if (!moved) throw std::bad_alloc();
    data_.release(), data_.reset(moved);
    capacity_ = capacity;
    prefer_huge_pages(moved, capacity);
  }

  std::unique_ptr<T, Free> data_;
  Index capacity_ = 0;
};

// Runs fill(span, part) on each thread's range of the items.
template <class Part, class Fill>
std::vector<Part> map_parts(Launch launch, Index count, Fill fill) {
  std::vector<Part> parts(max<Index>(1, min<Index>(launch.threads, count)));
  parallel_parts(launch, parts.size(), [&](Index part_index) {
    Part part;  // on this thread's stack, where no other shares its cache lines
    fill(split_range(count, part_index, parts.size()), part);
    parts[part_index] = std::move(part);
  });
  return parts;
}

// Concatenates one field of all the parts.
template <class Part, class T>
OwnedArray<T> concatenate_parts(Launch launch, std::vector<Part>& parts,
                                GrowableArray<T> Part::* field) {
  GrowableArray<T>& all = parts[0].*field;
  for (std::size_t i = 1; i < parts.size(); ++i) {
    const GrowableArray<T> next = std::move(parts[i].*field);
    T* to = all.reserve_tail(next.size);
    const Index pieces = count_parts(launch, next.size / 8);
    parallel_parts(launch, pieces, [&](Index piece) {
      const Span span = split_range(next.size, piece, pieces);
      std::copy(next.data() + span.begin, next.data() + span.end, to + span.begin);
    });
    all.size += next.size;
  }
  return all.release();
}

}  // namespace kgfast
