// Parallel regions on the OpenMP runtime that torch has loaded, which on Linux is libgomp.
//
// clang compiles OpenMP directives for LLVM's runtime alone, and two thread pools in one process
// spin against each other. So a clang build calls libgomp's entry points itself.
#pragma once

#include "common/views.h"

#ifdef __clang__
extern "C" {
void GOMP_parallel(void (*function)(void*), void* data, unsigned thread_count, unsigned flags);
void GOMP_barrier();
int omp_get_thread_num();
int omp_get_num_threads();
}
#else
#include <omp.h>
#endif

namespace kgfast {

// Runs body() on each of at most `thread_count` threads. It must not throw.
template <class Body>
void run_parallel_region(int thread_count, Body body) {
#ifdef __clang__
  GOMP_parallel([](void* data) { (*static_cast<Body*>(data))(); }, &body, thread_count, 0);
#else
#pragma omp parallel num_threads(thread_count)
  body();
#endif
}

// Waits until every thread of the enclosing region has called this.
inline void wait_at_barrier() {
#ifdef __clang__
  GOMP_barrier();
#else
#pragma omp barrier
#endif
}

// Runs body(part) for the calling thread's parts, which are assigned round robin.
template <class Body>
void for_each_assigned_part(Index part_count, Body body) {
  const Index thread_count = omp_get_num_threads();
  for (Index part = omp_get_thread_num(); part < part_count; part += thread_count) body(part);
}

}  // namespace kgfast
