// (row, class) pairs sorted into blocks of classes, so that a tile finds its pairs in constant
// time.
#pragma once

#include <numeric>
#include <vector>

#include "common/views.h"

namespace kgfast {

class Buckets {
 public:
  struct Entry {
    Index row, id;
  };
  struct Range {
    const Entry *first, *last;
    const Entry* begin() const { return first; }
    const Entry* end() const { return last; }
  };

  // list(add) calls add(row, id) for every pair. It runs twice, and a block keeps its order.
  template <class List>
  void fill(Index classes, Index block_size, List list) {
    starts_.assign(ceil_div(classes, block_size) + 2, 0);
    list([&](Index, Index id) { ++starts_[id / block_size + 2]; });
    std::partial_sum(starts_.begin(), starts_.end(), starts_.begin());
    entries_.resize(starts_.back());
    list([&](Index row, Index id) { entries_[starts_[id / block_size + 1]++] = {row, id}; });
  }

  Range operator[](Index block) const {
    return {entries_.data() + starts_[block], entries_.data() + starts_[block + 1]};
  }

 private:
  std::vector<Index> starts_;
  std::vector<Entry> entries_;
};

}  // namespace kgfast
