// Engines multiply one tile. All read 32-bit words in the same two layouts: a strip is kRows rows
// of words, and a panel is one line of kColumns words per step in depth. A word holds one float32,
// two 16-bit values or four bytes.
#pragma once

#include "cpu/simd.h"

namespace kgfast {

struct Tile {
  const float* strip;
  Index strip_stride;
  const float* panel;
  Index words;
  const float* row_scales;  // read only by engines with kNorm
  const float *column_scales, *column_shifts;
  float* out;
  Index out_stride;
  bool accumulate;
};

// Keeps a tile in vector registers. Arithmetic supplies `multiply_add` and `finish`.
template <class Arithmetic>
struct RegisterEngine {
  static constexpr Index kRows = kLanes == 16 ? 8 : 6;
  static constexpr Index kColumns = 2 * kLanes;
  static constexpr Index kDepthStep = 1;
  static constexpr bool kBytes = false;
  // The softmax's block of classes and queries, whose sides are the depths of its gradient
  // products.
  static constexpr Index kBlockClasses = 96, kBlockQueries = 256;
  struct Session {};

  // With `is_narrow`, only the first vector of columns is computed.
  static void multiply(const Tile& tile, bool is_narrow) {
    is_narrow ? run<1>(tile) : run<2>(tile);
  }

 private:
  template <int kVectors>
  [[gnu::noinline]] static void run(const Tile& tile) {
    Floats sums[kRows][kVectors] = {};
    const float *strip = tile.strip, *panel = tile.panel;
    const Index stride = tile.strip_stride;
#pragma GCC unroll 2
    for (Index word = tile.words; word > 0; --word, ++strip, panel += kColumns) {
      Floats columns[kVectors];
      for (int v = 0; v < kVectors; ++v) columns[v] = load(panel + v * kLanes);
#pragma GCC unroll 8
      for (int row = 0; row < kRows; ++row) {
        std::int32_t bits;
        std::memcpy(&bits, strip + row * stride, sizeof bits);
        const Floats value = (Floats)(bits + Ints{});
#pragma GCC unroll 2
        for (int v = 0; v < kVectors; ++v) {
          sums[row][v] = Arithmetic::multiply_add(sums[row][v], value, columns[v]);
        }
      }
    }
    // The loop needs every register. Without this copy gcc spills its sums on each pass.
    Floats results[kRows][kVectors];
#pragma GCC unroll 16
    for (int i = 0; i < kRows * kVectors; ++i) {
      results[i / kVectors][i % kVectors] = sums[i / kVectors][i % kVectors];
    }
    if constexpr (Arithmetic::kNorm > 0) asm volatile("" : "+m"(results) : : "memory");
    const Tile to = tile;
#pragma GCC unroll 8
    for (int row = 0; row < kRows; ++row) {
#pragma GCC unroll 2
      for (int v = 0; v < kVectors; ++v) {
        float* out = to.out + row * to.out_stride + v * kLanes;
        const Floats result = Arithmetic::finish(results[row][v], to, row, v);
        store(out, to.accumulate ? load(out) + result : result);
      }
    }
  }
};

// Each engine's error(depth) bounds |its product - the exact one| / (|row| * |column|), apart from
// the rounding of float32 sums.

struct Float32 : RegisterEngine<Float32> {
  static constexpr Index kValuesPerWord = 1;
  static constexpr float kNorm = 0;

  static float error(Index) { return 0; }
  static Floats encode(const Floats* values) { return values[0]; }
  static Floats multiply_add(Floats sum, Floats a, Floats b) { return sum + a * b; }
  static Floats finish(Floats sum, const Tile&, int, int) { return sum; }
};

// |a - b| = a + b - 2 min(a, b), so sums of minima give L1 distances at a product's speed.
struct Minima : RegisterEngine<Minima> {
  static constexpr Index kValuesPerWord = 1;
  static constexpr float kNorm = 0;

  static Floats encode(const Floats* values) { return values[0]; }
  static Floats multiply_add(Floats sum, Floats a, Floats b) { return sum + (a < b ? a : b); }
  static Floats finish(Floats sum, const Tile&, int, int) { return 2 * sum; }
};

#ifdef __AVX2__

// 16-bit integers multiply at up to twice the rate of float32. Every row and column is scaled to
// the norm kNorm, so by Cauchy-Schwarz no 32-bit sum overflows.
struct Int16 : RegisterEngine<Int16> {
  static constexpr Index kValuesPerWord = 2;
  static constexpr float kNorm = 32000;

  static float error(Index depth) {
    const float element_error = 0.51f * __builtin_sqrtf(static_cast<float>(depth)) / kNorm;
    return element_error * (2 + element_error);
  }
  static Floats encode(const Floats* values) {
    return (Floats)(((Bits)(values[0] + kRounder) & 0xFFFF) | (Bits)(values[1] + kRounder) << 16);
  }
  static Floats multiply_add(Floats sum, Floats a, Floats b) {
    // With intrinsics gcc reorders the integer sums and spills them.
#ifdef __AVX512VNNI__
    asm("vpdpwssd %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
#else
    Floats pairs;
    asm("vpmaddwd %3, %2, %1; vpaddd %1, %0, %0" : "+x"(sum), "=&x"(pairs) : "x"(a), "x"(b));
#endif
    return sum;
  }
  static Floats finish(Floats sum, const Tile& tile, int row, int v) {
    return __builtin_convertvector((Ints)sum, Floats) * tile.row_scales[row] *
           load(tile.column_scales + v * kLanes);
  }
};

#endif

#ifdef __AVX512VNNI__

// Bytes multiply at twice that rate again. Each row's and column's largest value becomes kNorm. The
// instruction needs one unsigned operand, so a strip holds its values plus 128, and a column's
// shift subtracts that term.
struct Int8 : RegisterEngine<Int8> {
  static constexpr Index kValuesPerWord = 4;
  static constexpr bool kBytes = true;
  static constexpr float kNorm = 127;

  static Floats encode(const Floats* values) {
    const auto byte = [&](int i) { return ((Bits)(values[i] + kRounder) & 0xFF) << 8 * i; };
    return (Floats)(byte(0) | byte(1) | byte(2) | byte(3));
  }
  static Floats plus_128(Floats words) { return (Floats)((Bits)words ^ 0x80808080); }
  static Floats multiply_add(Floats sum, Floats a, Floats b) {
    asm("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
    return sum;
  }
  static Floats finish(Floats sum, const Tile& tile, int row, int v) {
    const Bits shifted = (Bits)sum - (Bits)load(tile.column_shifts + v * kLanes);
    return Int16::finish((Floats)shifted, tile, row, v);
  }
};

#endif

#if defined(__AMX_BF16__)

// Two by two AMX tiles of bfloat16 products with float32 sums.
struct Amx {
  static constexpr Index kRows = 32, kColumns = 32, kDepthStep = 16, kValuesPerWord = 2;
  static constexpr bool kBytes = false;
  // Loading and storing sums costs as much as a depth of about 100, so blocks are larger here.
  static constexpr Index kBlockClasses = 288, kBlockQueries = 512;
  static constexpr float kNorm = 0;

  // Tile shapes are per thread, and oneDNN sets its own between our calls.
  struct Session {
    Session() {
      alignas(64) unsigned char shapes[64] = {1};
      for (int tile = 0; tile < 8; ++tile) {
        shapes[16 + 2 * tile] = 64;  // bytes in a row
        shapes[48 + tile] = 16;      // rows
      }
      asm volatile("ldtilecfg %0" : : "m"(shapes));
    }
    ~Session() { _tile_release(); }
  };

  static float error(Index) { return 0x1p-7f + 0x1p-16f; }
  static Floats encode(const Floats* values) {
    const Ints lane_ids = Ints{0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    const Ints interleave = lane_ids | (lane_ids + 16) << 16;
    return (Floats)_mm512_permutexvar_epi16((__m512i)interleave,
                                            (__m512i)_mm512_cvtne2ps_pbh(values[1], values[0]));
  }

  static void multiply(const Tile& tile, bool) {
    const Index out_bytes = tile.out_stride * 4, strip_bytes = tile.strip_stride * 4;
    float *upper = tile.out, *lower = tile.out + 16 * tile.out_stride;
    // gcc's tile intrinsics do not declare the memory that they read.
    asm volatile("" ::: "memory");
    if (tile.accumulate) {
      _tile_loadd(0, upper, out_bytes);
      _tile_loadd(1, upper + 16, out_bytes);
      _tile_loadd(2, lower, out_bytes);
      _tile_loadd(3, lower + 16, out_bytes);
    } else {
      _tile_zero(0);
      _tile_zero(1);
      _tile_zero(2);
      _tile_zero(3);
    }
    for (Index word = 0; word < tile.words; word += kDepthStep) {
      _tile_loadd(4, tile.strip + word, strip_bytes);
      _tile_stream_loadd(6, tile.panel + word * kColumns, kColumns * 4);
      _tile_dpbf16ps(0, 4, 6);
      _tile_stream_loadd(7, tile.panel + word * kColumns + 16, kColumns * 4);
      _tile_dpbf16ps(1, 4, 7);
      _tile_loadd(5, tile.strip + 16 * tile.strip_stride + word, strip_bytes);
      _tile_dpbf16ps(2, 5, 6);
      _tile_dpbf16ps(3, 5, 7);
    }
    _tile_stored(0, upper, out_bytes);
    _tile_stored(1, upper + 16, out_bytes);
    _tile_stored(2, lower, out_bytes);
    _tile_stored(3, lower + 16, out_bytes);
    asm volatile("" ::: "memory");
  }
};

using FastEngine = Amx;
#elif defined(__AVX2__)
using FastEngine = Int16;
#else
using FastEngine = Float32;
#endif

// For scores whose gradient is sampled, which adds far more noise than bytes do.
#if defined(__AVX512VNNI__) && !defined(__AMX_BF16__)
using LowPrecisionEngine = Int8;
#else
using LowPrecisionEngine = FastEngine;
#endif

}  // namespace kgfast
