// The k largest of many sort keys, as a min-heap.
#pragma once

#include <algorithm>
#include <cmath>
#include <functional>

#include "common/sort_key.h"

namespace kgfast {

struct TopKHeap {
  Index *begin, *end;

  TopKHeap(Matrix<Index> keys, Index row) : begin(keys[row]), end(begin + keys.columns) {}

  void clear() const { std::fill(begin, end, kNoCandidate); }
  // No lower score can enter.
  float threshold() const { return *begin == kNoCandidate ? -INFINITY : key_score(*begin); }

  void push(float score, Index id) const {
    const Index key = sort_key(score, id);
    if (key < *begin) return;
    std::pop_heap(begin, end, std::greater<>());
    end[-1] = key;
    std::push_heap(begin, end, std::greater<>());
  }

  // Sorts the keys in descending order.
  void sort() const { std::sort_heap(begin, end, std::greater<>()); }
};

}  // namespace kgfast
