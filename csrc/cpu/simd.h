// Vectors of this level's own width, on the compiler's vector types.
#pragma once

#include <cstring>

#include "common/views.h"

#ifdef __x86_64__
#include <immintrin.h>
#endif

namespace kgfast {

#if defined(__AVX512F__)
constexpr int kLanes = 16;
#elif defined(__AVX2__)
constexpr int kLanes = 8;
#else
constexpr int kLanes = 4;
#endif

using Floats = float __attribute__((vector_size(kLanes * 4)));
using Ints = std::int32_t __attribute__((vector_size(kLanes * 4)));
using Bits = std::uint32_t __attribute__((vector_size(kLanes * 4)));

// Subtracting zero changes no value, so this compiles to a bare broadcast.
inline Floats splat(float x) { return x - Floats{}; }

inline Floats load(const float* from) {
  Floats x;
  std::memcpy(&x, from, sizeof x);
  return x;
}

inline void store(float* to, Floats x) { std::memcpy(to, &x, sizeof x); }

// The first `count` values and then zeros. `count` may lie outside [0, kLanes].
inline Floats load(const float* from, Index count) {
  if (count >= kLanes) return load(from);
  if (count <= 0) return Floats{};
#if defined(__AVX512F__)
  return _mm512_maskz_loadu_ps(static_cast<__mmask16>((1u << count) - 1), from);
#elif defined(__AVX2__)
  return _mm256_maskload_ps(from, (__m256i)(Ints{0, 1, 2, 3, 4, 5, 6, 7} < int(count)));
#else
  Floats x{};
  std::memcpy(&x, from, count * sizeof(float));
  return x;
#endif
}

inline void store(float* to, Floats x, Index count) {
  if (count >= kLanes) return store(to, x);
#if defined(__AVX512F__)
  if (count > 0) _mm512_mask_storeu_ps(to, static_cast<__mmask16>((1u << count) - 1), x);
#else
  for (Index lane = 0; lane < count; ++lane) to[lane] = x[lane];
#endif
}

// Visits a row a vector at a time. Only the last visit's `count` is not known to the compiler.
template <class Body>
[[gnu::always_inline]] inline void for_each_vector(Index size, Body body) {
  Index i = 0;
  for (; i + kLanes <= size; i += kLanes) body(i, Index{kLanes});
  if (i < size) body(i, size - i);
}

// Bit i is set where a[i] >= b[i], which NaN never is.
inline unsigned compare_ge(Floats a, Floats b) {
#if defined(__AVX512F__)
  return _mm512_cmp_ps_mask(a, b, _CMP_GE_OQ);
#elif defined(__AVX2__)
  return _mm256_movemask_ps((Floats)(a >= b));
#elif defined(__x86_64__)
  return _mm_movemask_ps((Floats)(a >= b));
#else
  const Ints bits = (a >= b) & Ints{1, 2, 4, 8};
  return bits[0] | bits[1] | bits[2] | bits[3];
#endif
}

template <class Visit>
inline void for_each_lane(std::uint64_t bits, Visit visit) {
  for (; bits != 0; bits &= bits - 1) visit(__builtin_ctzll(bits));
}

// The sum of a vector's groups of four lanes.
template <class Wide>
inline auto fold_lanes(Wide x) {
  typedef decltype(+x[0]) Quad __attribute__((vector_size(16)));
  Quad quad{x[0], x[1], x[2], x[3]};
#pragma GCC unroll 4
  for (int i = 4; i < kLanes; i += 4) quad += Quad{x[i], x[i + 1], x[i + 2], x[i + 3]};
  return quad;
}

template <class Wide>
inline auto sum_lanes(Wide x) {
  const auto quad = fold_lanes(x);
  return (quad[0] + quad[2]) + (quad[1] + quad[3]);
}

// Four times sum_lanes, in half the instructions.
inline void sum_lanes_of_four(Floats a, Floats b, Floats c, Floats d, float* sums) {
  using Quad = decltype(fold_lanes(a));
  const auto halve = [](Quad x, Quad y) {
    return Quad{x[0], x[2], y[0], y[2]} + Quad{x[1], x[3], y[1], y[3]};
  };
  const Quad result =
      halve(halve(fold_lanes(a), fold_lanes(b)), halve(fold_lanes(c), fold_lanes(d)));
  std::memcpy(sums, &result, sizeof result);
}

inline Ints get_lane_ids() {
  Ints ids{};
  for (int lane = 0; lane < kLanes; ++lane) ids[lane] = lane;
  return ids;
}

inline Floats absolute(Floats x) { return (Floats)((Ints)x & INT32_MAX); }

// Of values that are not negative. Compared as integers, NaN is the largest.
inline Floats max_magnitude(Floats a, Floats b) { return (Ints)a > (Ints)b ? a : b; }

// Lane i of the result is lane i ^ gap of x.
inline Ints exchange_lanes(Ints x, int gap) {
#ifdef __clang__
  Ints result{};  // clang has no shuffle by a variable mask, and folds this loop into one
  for (int lane = 0; lane < kLanes; ++lane) result[lane] = x[lane ^ gap];
  return result;
#else
  return __builtin_shuffle(x, get_lane_ids() ^ gap);
#endif
}

inline float find_max_magnitude(const float* values, Index size) {
  Ints max_value{};
  for_each_vector(size, [&](Index i, Index count) {
    const Ints magnitudes = (Ints)absolute(load(values + i, count));
    max_value = magnitudes > max_value ? magnitudes : max_value;
  });
#pragma GCC unroll 4
  for (int gap = kLanes / 2; gap > 0; gap /= 2) {
    const Ints others = exchange_lanes(max_value, gap);
    max_value = others > max_value ? others : max_value;
  }
  return ((Floats)max_value)[0];
}

// Adding this leaves the nearest integer in the low bits of a float below 2^22.
constexpr float kRounder = 0x1.8p23f;

// e^x for x <= 0 to about 2e-7, and zero below -87. NaN stays NaN. `Words` are the bits of `Real`.
template <class Real, class Words>
[[gnu::always_inline]] inline Real compute_exponential(Real x) {
  const Real rounded = x * 1.44269504f + kRounder;
  const Real n = rounded - kRounder;
  const Real r = (x - n * 0.693359375f) + n * 2.12194440e-4f;
  const Real series =
      ((((8.2902887e-3f * r + 4.1898119e-2f) * r + 0.16667638f) * r + 0.49999148f) * r +
       0.99999970f) *
          r +
      1.0f;
  const Real power = __builtin_bit_cast(Real, (__builtin_bit_cast(Words, rounded) + 127) << 23);
  return x < -87.0f ? Real{} : series * power;
}

inline Floats exponential(Floats x) { return compute_exponential<Floats, Bits>(x); }
// For the loops of shared kernels, which the compiler vectorises.
inline float fast_exp(float x) { return compute_exponential<float, std::uint32_t>(x); }

// The same to about 1e-4, which is less than 16-bit products lose.
inline Floats fast_exponential(Floats x) {
  const Floats rounded = x * 1.44269504f + (kRounder + 127);
  const Floats r = x * 1.44269504f - (rounded - (kRounder + 127));
  const Floats series = ((5.5008931e-2f * r + 0.24221096f) * r + 0.69328293f) * r + 1.0f;
  return x < -87.0f ? Floats{} : series * (Floats)((Bits)rounded << 23);
}

inline Floats sigmoid(Floats x) {
  const Floats small = exponential(-absolute(x));
  return (x < 0 ? small : splat(1)) / (1 + small);
}

// Never inlined: every score that decides a rank must come from the same instructions.
[[gnu::noinline]] inline float dot(const float* a, const float* b, Index size) {
  Floats sums[4] = {};
  Index i = 0;
  for (; i + 4 * kLanes <= size; i += 4 * kLanes) {
    for (int j = 0; j < 4; ++j) sums[j] += load(a + i + j * kLanes) * load(b + i + j * kLanes);
  }
  for (; i < size; i += kLanes) sums[0] += load(a + i, size - i) * load(b + i, size - i);
  return sum_lanes((sums[0] + sums[1]) + (sums[2] + sums[3]));
}

// Never inlined, for the same reason.
[[gnu::noinline]] inline float manhattan_distance(const float* a, const float* b, Index size) {
  Floats sums{};
  for_each_vector(size, [&](Index i, Index count) {
    sums += absolute(load(a + i, count) - load(b + i, count));
  });
  return sum_lanes(sums);
}

// An upper bound on the norm that is safe to divide by, even where squares underflow.
inline float norm_from_squares(float squares) { return __builtin_sqrtf(squares) + 1e-12f; }

// NaN counts as nonzero.
[[gnu::always_inline]] inline bool has_nonzero(const float* values, Index size) {
  Ints mask{};
  for_each_vector(size, [&](Index i, Index count) { mask |= load(values + i, count) != 0; });
  return compare_ge(mask ? splat(1) : Floats{}, splat(1)) != 0;
}

inline void add_scaled(float* to, const float* from, float scale, Index size) {
#pragma omp simd
  for (Index i = 0; i < size; ++i) to[i] += scale * from[i];
}

// Requests exclusive ownership of the cache line now, so that the store does not stall.
inline void prefetch_write(const float* address) {
#ifdef __AVX2__
  asm volatile("prefetchw (%0)" : : "r"(address));
#else
  prefetch_read(address);
#endif
}

inline void transpose(Input from, Output to) {
  using Quad = float __attribute__((vector_size(16)));
  const Index rows = from.rows & ~3, columns = from.columns & ~3;
  for (Index row = 0; row < rows; row += 4) {
    for (Index column = 0; column < columns; column += 4) {
      const auto in = [&](int i) {
        Quad quad;
        std::memcpy(&quad, from[row + i] + column, sizeof quad);
        return quad;
      };
      const auto out = [&](int i, Quad quad) {
        std::memcpy(to[column + i] + row, &quad, sizeof quad);
      };
      const Quad a = in(0), b = in(1), c = in(2), d = in(3);
      const Quad ab_low{a[0], b[0], a[1], b[1]}, ab_high{a[2], b[2], a[3], b[3]};
      const Quad cd_low{c[0], d[0], c[1], d[1]}, cd_high{c[2], d[2], c[3], d[3]};
      out(0, Quad{ab_low[0], ab_low[1], cd_low[0], cd_low[1]});
      out(1, Quad{ab_low[2], ab_low[3], cd_low[2], cd_low[3]});
      out(2, Quad{ab_high[0], ab_high[1], cd_high[0], cd_high[1]});
      out(3, Quad{ab_high[2], ab_high[3], cd_high[2], cd_high[3]});
    }
  }
  for (Index row = 0; row < from.rows; ++row) {
    for (Index column = row < rows ? columns : 0; column < from.columns; ++column) {
      to[column][row] = from[row][column];
    }
  }
}

}  // namespace kgfast
