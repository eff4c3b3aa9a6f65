#include "cuda/thread_group.h"
// The shared kernels use the ThreadGroup that is included above.
#include "common/walk_tables.h"

namespace kgfast {

template <class Walker>
struct WholeWalk {
  Walker walker;

  KG_DEVICE void operator()(Index item) const {
    Walk walk;
    for (bool is_active = walker.start(walk, item); is_active;
         is_active = (walker.is_biased() && walker.should_retry(walk)) || walker.take_edge(walk)) {
      walker.propose_edge(walk);
      if (walker.is_weighted()) walker.apply_alias(walk);
      if (!walker.is_biased()) continue;
      walker.prefetch_probe(walk);
      if (!walker.test_proposal(walk)) continue;
      while (walker.step_search(walk)) {
      }
      walker.finish_search(walk);
    }
  }
};

// A thread per walk: the GPU's scheduler hides the memory latency.
void random_walk(Launch launch, Edges edges, WalkTables tables, WalkOptions options, Ids starts,
                 Matrix<Node> walks) {
  with_walker(launch.faults, edges, tables, options, starts, walks, [&](auto walker) {
    for_each_item(launch, starts.size, WholeWalk<decltype(walker)>{walker});
  });
}

}  // namespace kgfast
