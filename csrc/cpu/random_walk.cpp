#include <utility>

#include "cpu/thread_group.h"
// The shared kernels use the ThreadGroup that is included above.
#include "common/walk_tables.h"

namespace kgfast {
namespace {

// Enough walks in flight to keep memory busy (as in ThunderRW).
constexpr int kInFlight = 64;

// A subset of the walks in flight. Their conditions are unpredictable, so they are listed without
// branches.
struct WalkList {
  Walk* walks[kInFlight];
  int count = 0;

  void add_if(bool condition, Walk& walk) {
    walks[count] = &walk;
    count += condition;
  }
};

// Searches advance together, so their cache misses overlap.
template <class Walker>
void test_proposals(const Walker& walker, Walk* walks, int count) {
  WalkList ambiguous;
  for (int i = 0; i < count; ++i) walker.prefetch_probe(walks[i]);
  for (int i = 0; i < count; ++i) ambiguous.add_if(walker.test_proposal(walks[i]), walks[i]);
  WalkList searching = ambiguous;
  while (const int active_count = std::exchange(searching.count, 0)) {
    for (int i = 0; i < active_count; ++i) {
      searching.add_if(walker.step_search(*searching.walks[i]), *searching.walks[i]);
    }
  }
  for (int i = 0; i < ambiguous.count; ++i) walker.finish_search(*ambiguous.walks[i]);
}

template <class Walker>
[[gnu::flatten]] void run_interleaved(const Walker walker, Span items) {
  Walk walks[kInFlight];
  const auto refill = [&](Walk& walk) {
    while (items.begin < items.end) {
      if (walker.start(walk, items.begin++)) return true;
    }
    return false;
  };
  int count = 0;
  while (count < kInFlight && refill(walks[count])) ++count;
  while (count > 0) {
    for (int i = 0; i < count; ++i) walker.propose_edge(walks[i]);
    for (int i = 0; i < count && walker.is_weighted(); ++i) walker.apply_alias(walks[i]);
    // Called from the back, since the last walk replaces one that ends.
    const auto take_edge = [&](Walk& walk) {
      if (!walker.take_edge(walk) && !refill(walk)) walk = walks[--count];
    };
    if (!walker.is_biased()) {
      for (int i = count; i-- > 0;) take_edge(walks[i]);
      continue;
    }
    test_proposals(walker, walks, count);
    WalkList accepted;
    for (int i = 0; i < count; ++i) accepted.add_if(!walker.should_retry(walks[i]), walks[i]);
    for (int i = accepted.count; i-- > 0;) take_edge(*accepted.walks[i]);
  }
}

}  // namespace

void random_walk(Launch launch, Edges edges, WalkTables tables, WalkOptions options, Ids starts,
                 Matrix<Node> walks) {
  with_walker(launch.faults, edges, tables, options, starts, walks, [&](auto walker) {
    const Index chunk = max<Index>(4 * kInFlight, 65536 / walks.columns);
    parallel_chunks(launch, starts.size, chunk,
                    [&](Span items) { run_interleaved(walker, items); });
  });
}

}  // namespace kgfast
