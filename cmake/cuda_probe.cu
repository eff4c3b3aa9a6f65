// Uses what the kernels need of nvcc and of the target architectures, and builds in seconds.
#include "cuda/thread_group.h"

void launch_probe(kgfast::Launch launch, double* total) {
  kgfast::for_each_row(launch, 1, 1, [=] KG_DEVICE(kgfast::ThreadGroup group, kgfast::Index) {
    kgfast::atomic_add(total, group.reduce_sum(1.0));
  });
}

int main() {}
