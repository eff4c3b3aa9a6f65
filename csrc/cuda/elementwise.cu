#include "cuda/thread_group.h"
// The shared kernels use the ThreadGroup that is included above.
#include "common/description_pool.h"
#include "common/layers.h"
#include "common/loss_reduction.h"
#include "common/margin.h"
#include "common/optimizer.h"
#include "common/split_keys.h"
