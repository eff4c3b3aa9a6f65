// The tiled loop under every CPU product. The right operand is packed once and stays in cache; the
// left one streams past it and is encoded on the way, so no packed copy outlives a call.
#pragma once

#include "common/kernels.h"
#include "cpu/engines.h"
#include "cpu/memory.h"

namespace kgfast {

template <class Engine>
class Panels {
  static constexpr Index kRows = Engine::kRows, kColumns = Engine::kColumns;
  static constexpr Index kValues = Engine::kValuesPerWord;
  static constexpr bool kScaled = Engine::kNorm > 0;

 public:
  // How many columns of this depth fit the cache.
  static Index get_cache_columns(Index depth) {
    return max(kColumns, get_cache_words() / count_words(depth) / kColumns * kColumns);
  }

  void pack(Operand right) {
    depth_ = right.rows();
    words_ = count_words(depth_);
    const Index padded = round_up(right.columns(), kColumns);
    packed_ = panels_.reserve(padded * (words_ + 2));
    scales_ = packed_ + padded * words_;
    shifts_ = scales_ + padded;
    thread_local Buffer transposed_copy;
    for (Index column = 0; column < right.columns(); column += kColumns) {
      const Operand part = right.block(0, column, depth_, min(kColumns, right.columns() - column));
      const Input values = to_row_major(part, transposed_copy);
      for (Index lane = 0; lane < kColumns; lane += kLanes) {
        encode_columns(values, lane, packed_ + column * words_ + lane, column + lane);
      }
    }
  }

  // out (+)= left @ the packed operand. `out` may include the zero columns that pad the last panel.
  void multiply(Operand left, Output out, bool accumulate) const {
    [[maybe_unused]] const typename Engine::Session session;
    thread_local Buffer transposed_copy, encoded;
    const Output strip = encoded.matrix(kRows, words_);
    const Index step = left.transposed ? round_up(96, kRows) : out.rows;
    for (Index first = 0; first < out.rows; first += step) {
      const Index count = min(step, out.rows - first);
      const Input rows = to_row_major(left.block(first, 0, count, depth_), transposed_copy);
      for (Index row = 0; row < count; row += kRows) {
        const Index height = min(kRows, count - row);
        multiply_strip(rows.slice(row, height), strip, out.slice(first + row, height), accumulate);
      }
    }
  }

 private:
  // Word i holds the values i, i + words and so on, which needs no shuffle in either layout.
  static Index count_words(Index depth) {
    return round_up(ceil_div(depth, kValues), Engine::kDepthStep);
  }

  static Input to_row_major(Operand operand, Buffer& buffer) {
    if (!operand.transposed) return operand.stored;
    const Output copy = buffer.matrix(operand.rows(), operand.columns());
    transpose(operand.stored, copy);
    return copy.view();
  }

  // The word of values(i), values(i + words) and so on.
  template <class Values>
  [[gnu::always_inline]] static Floats word(Index i, Index words, Values values) {
    Floats parts[kValues];
#pragma GCC unroll 4
    for (Index part = 0; part < kValues; ++part) parts[part] = values(i + part * words);
    return Engine::encode(parts);
  }

  void encode_columns(Input values, Index first, float* to, Index column) const {
    const Index width = values.columns - first, depth = depth_, words = words_;
    const auto load_row = [=](Index i) {
      return i < depth ? load(values[i] + first, width) : Floats{};
    };
    Floats factor = splat(1);
    if constexpr (kScaled) {
      Floats norms{};
      for (Index i = 0; i < depth; i += 2) {
        const Floats a = load_row(i) * load_row(i), b = load_row(i + 1) * load_row(i + 1);
        norms = Engine::kBytes ? max_magnitude(norms, max_magnitude(a, b)) : norms + (a + b);
      }
      for (int lane = 0; lane < kLanes; ++lane) norms[lane] = norm_from_squares(norms[lane]);
      factor = Engine::kNorm / norms;
      store(scales_ + column, norms / Engine::kNorm);
    }
    Floats shift{};
    for (Index i = 0; i < words; ++i) {
      const Floats packed = word(i, words, [=](Index j) { return load_row(j) * factor; });
      store(to + i * kColumns, packed);
      if constexpr (Engine::kBytes)
        shift = Engine::multiply_add(shift, Engine::plus_128(Floats{}), packed);
    }
    store(shifts_ + column, shift);
  }

  // Returns the scale that restores the row.
  float encode_row(const float* values, float* to) const {
    const Index depth = depth_, words = words_;
    float factor = 1;
    if constexpr (Engine::kBytes) {
      factor = Engine::kNorm / (find_max_magnitude(values, depth) + 1e-12f);
    } else if constexpr (kScaled) {
      factor = Engine::kNorm / norm_from_squares(dot(values, values, depth));
    }
    for (Index i = 0; i < words; i += kLanes) {
      Floats packed = word(i, words, [=](Index j) { return load(values + j, depth - j) * factor; });
      if constexpr (Engine::kBytes) packed = Engine::plus_128(packed);
      store(to + i, packed);
    }
    return 1 / factor;
  }

  void multiply_strip(Input rows, Output strip, Output out, bool accumulate) const {
    float row_scales[kRows] = {};
    Tile tile{rows.data, rows.stride, nullptr, words_, row_scales, {}, {}, nullptr, 0, false};
    if (kValues > 1 || rows.rows < kRows) {
      for (Index row = 0; row < rows.rows; ++row)
        row_scales[row] = encode_row(rows[row], strip[row]);
      std::memset(strip[rows.rows], 0, (kRows - rows.rows) * strip.stride * sizeof(float));
      tile.strip = strip.data;
      tile.strip_stride = strip.stride;
    }
    // Each tile prefetches its part of the next strip; a prefetch past the end is harmless.
    const Index prefetch_size = round_up(ceil_div(depth_, ceil_div(out.columns, kColumns)), 16);
    for (Index column = 0, fetched = 0; column < out.columns; column += kColumns) {
      const Index width = min(kColumns, out.columns - column);
      for (Index row = 0; row < kRows; ++row) {
        prefetch(rows[kRows + row] + fetched, min(prefetch_size, depth_ - fetched));
        prefetch(out[row] + column + kColumns - 16, 17);
      }
      fetched += prefetch_size;
      tile.panel = packed_ + column * words_;
      tile.column_scales = scales_ + column;
      tile.column_shifts = shifts_ + column;
      const bool is_full_tile = width == kColumns && out.rows == kRows;
      alignas(64) float partial_tile[kRows][kColumns];
      tile.out = is_full_tile ? out.data + column : partial_tile[0];
      tile.out_stride = is_full_tile ? out.stride : kColumns;
      tile.accumulate = is_full_tile && accumulate;
      Engine::multiply(tile, width <= kLanes);
      if (is_full_tile) continue;
      for (Index row = 0; row < out.rows; ++row) {
        for (Index i = 0; i < width; i += kLanes) {
          float* to = out[row] + column + i;
          store(to, load(partial_tile[row] + i) + (accumulate ? load(to, width - i) : Floats{}),
                width - i);
        }
      }
    }
  }

  Buffer panels_;
  float *packed_ = nullptr, *scales_ = nullptr, *shifts_ = nullptr;
  Index depth_ = 0, words_ = 0;
};

}  // namespace kgfast
