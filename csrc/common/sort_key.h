// One integer that orders candidates by score, and equal scores by lower id.
#pragma once

#include <cstring>

#include "common/views.h"

namespace kgfast {

constexpr Index kNoCandidate = INT64_MIN;

// Maps the bits of floats to integers in the same order. It is its own inverse.
KG_HOST_DEVICE inline std::int32_t order_bits(std::int32_t bits) {
  return bits < 0 ? bits ^ INT32_MAX : bits;
}

KG_HOST_DEVICE inline Index sort_key(float score, Index id) {
  score += 0.0f;  // -0 ties with +0
  std::int32_t bits;
  memcpy(&bits, &score, sizeof bits);
  return order_bits(bits) * (Index{1} << 32) + (Index{UINT32_MAX} - id);
}

KG_HOST_DEVICE inline float key_score(Index key) {
  const std::int32_t bits = order_bits(static_cast<std::int32_t>(key >> 32));
  float score;
  memcpy(&score, &bits, sizeof score);
  return score;
}

// Replaces a key by its id, and sets its score. kNoCandidate gives -1 and `missing_score`.
KG_HOST_DEVICE inline void split_key(Index& key, float missing_score, float& score) {
  score = key == kNoCandidate ? missing_score : key_score(key);
  key = key == kNoCandidate ? -1 : UINT32_MAX - (key & UINT32_MAX);
}

}  // namespace kgfast
