// Counter-based random numbers: a value depends on (seed, stream, item, position) alone, so it is
// the same at any thread count and on either device.
#pragma once

#include "common/views.h"

namespace kgfast {

// The random numbers of one item, in sequence or by position.
class SplitMix64 {
 public:
  SplitMix64() = default;
  KG_HOST_DEVICE SplitMix64(Index seed, Index item, Index stream = 0)
      : state_(mix(mix(mix(seed) + stream) + item)) {}

  KG_HOST_DEVICE std::uint64_t at(Index position) const { return mix(state_ + position * kStep); }
  KG_HOST_DEVICE std::uint64_t next() { return mix((state_ += kStep) - kStep); }
  // In [0, 1).
  KG_HOST_DEVICE double uniform() { return static_cast<Index>(next() >> 11) * 0x1p-53; }
  KG_HOST_DEVICE std::uint32_t key() const { return static_cast<std::uint32_t>(state_); }

  // In [0, count), from the high half of `bits`. The count is below 2^32.
  KG_HOST_DEVICE static Index to_bounded(std::uint64_t bits, Index count) {
    return (bits >> 32) * count >> 32;
  }

 private:
  static constexpr std::uint64_t kStep = 0x9E3779B97F4A7C15ull;

  KG_HOST_DEVICE static std::uint64_t mix(std::uint64_t x) {
    x += kStep;
    x = (x ^ (x >> 30)) * 0xBF58476D1CE4E5B9ull;
    x = (x ^ (x >> 27)) * 0x94D049BB133111EBull;
    return x ^ (x >> 31);
  }

  std::uint64_t state_;
};

class Random {
 public:
  KG_HOST_DEVICE Random(Index seed, Index stream, Index item)
      : key_(SplitMix64(seed, item, stream).key()) {}

  // In [0, 1). 32-bit arithmetic keeps a loop over positions vectorised.
  KG_HOST_DEVICE float uniform(Index position) const {
    std::uint32_t x = key_ + static_cast<std::uint32_t>(position) * 0x9E3779B9u;
    x = (x ^ (x >> 16)) * 0x85EBCA6Bu;
    x = (x ^ (x >> 13)) * 0xC2B2AE35u;
    return static_cast<float>(static_cast<std::int32_t>(x >> 8)) * 0x1p-24f;
  }

 private:
  std::uint32_t key_;
};

// The seed is a tensor, so that a captured CUDA graph draws new masks on every replay. A rate of
// zero needs none.
struct Dropout {
  float rate;
  Ids seed;
  Index stream;

  KG_HOST_DEVICE Random row(Index row) const { return Random(seed ? seed[0] : 0, stream, row); }
  KG_HOST_DEVICE float factor(Random random, Index column) const {
    if (rate == 0) return 1;
    return random.uniform(column) >= rate ? 1.0f / (1.0f - rate) : 0.0f;
  }
};

}  // namespace kgfast
