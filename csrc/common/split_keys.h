// Included like layers.h.
#pragma once

#include "common/kernels.h"
#include "common/sort_key.h"

namespace kgfast {

void split_keys(Launch launch, Vector<Index> keys, float missing_score, Vector<float> scores) {
  for_each_item(launch, keys.size,
                [=] KG_DEVICE(Index i) { split_key(keys[i], missing_score, scores[i]); });
}

}  // namespace kgfast
