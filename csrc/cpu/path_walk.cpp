#include "cpu/path_walker.h"

namespace kgfast {

std::tuple<OwnedArray<Index>, OwnedArray<Node>, OwnedArray<float>> path_walk(Launch launch,
                                                                             PathGraph graph,
                                                                             PathQueries queries,
                                                                             PathOptions options) {
  struct Results {
    GrowableArray<Index> rows;  // three numbers each: query, path, size
    GrowableArray<Node> entities;
    GrowableArray<float> masses;
  } all;
  struct alignas(128) Worker {
    PathWalker walker;
    Results results;
    Index offset;
  };
  const Index count = validate(launch, graph, queries) ? queries.count() : 0;
  const Trie trie(launch, options.paths, graph);
  std::vector<Worker> workers;
  for (Index i = 0; i < min<Index>(count, launch.threads); ++i) {
    workers.push_back({{launch, graph, queries, trie, options.budget}, {}, 0});
  }
  // Each round's results are still in the cache when they are copied to their final offset.
  for (Index done = 0, queries_per_worker = 4; done < count;) {
    const Index size = min<Index>(count - done, queries_per_worker * workers.size());
    parallel_parts(launch, workers.size(), [&](Index part) {
      const Span range = split_range(size, part, workers.size());
      Results& results = workers[part].results;
      results.rows.size = results.entities.size = results.masses.size = 0;
      for (Index query = done + range.begin; query < done + range.end; ++query) {
        workers[part].walker.walk(query, [&](Index path, Distribution distribution) {
          results.rows.push(query), results.rows.push(path), results.rows.push(distribution.size);
          results.entities.append(distribution.entities, distribution.size);
          results.masses.append(distribution.masses, distribution.size);
        });
      }
    });
    Index end = all.entities.size;
    for (Worker& worker : workers) {
      all.rows.append(worker.results.rows.data(), worker.results.rows.size);
      worker.offset = std::exchange(end, end + worker.results.entities.size);
    }
    done += size;
    const Index expected = end / done * count;
    all.entities.extend_to(end, expected), all.masses.extend_to(end, expected);
    parallel_parts(launch, workers.size(), [&](Index part) {
      const auto& [_, results, offset] = workers[part];
      std::copy_n(results.entities.data(), results.entities.size, all.entities.data() + offset);
      std::copy_n(results.masses.data(), results.masses.size, all.masses.data() + offset);
    });
    queries_per_worker = max<Index>(4, (Index{1} << 19) * done / (end + done));
  }
  return {all.rows.release(), all.entities.release(), all.masses.release()};
}

void path_scores(Launch launch, PathGraph graph, PathQueries queries, PathOptions options,
                 PathWeights weights, Output scores) {
  if (!validate(launch, graph, queries) || scores.rows == 0) return;
  const Trie trie(launch, options.paths, graph);
  const Index chunk = ceil_div(scores.rows, 4 * launch.threads);
  parallel_chunks(launch, scores.rows, chunk, [&](Span range) {
    PathWalker walker(launch, graph, queries, trie, options.budget);
    GrowableArray<float> scratch;
    for (Index query = range.begin; query < range.end; ++query) {
      walker.walk(query, [&](Index path, Distribution distribution) {
        float *features = scratch.reserve_tail(distribution.size), *row = scores[query];
        apply_square_roots(distribution.masses, distribution.size, weights.roots, features);
        const float weight = weights.weights[path];
        for (Index i = 0; i < distribution.size; ++i)
          row[distribution.entities[i]] += weight * features[i];
      });
    }
  });
}

}  // namespace kgfast
