// Operand conversion and result accumulation for cuBLAS's products.
#include "cuda/packs.h"

namespace kgfast {

// A float is the sum of three bfloat16 terms, each 2^-8 of the previous one. Six of the nine
// products of two floats' terms are significant. They are ordered from small to large, to limit
// rounding in the sum.
KG_DEVICE inline void store_split_terms(Bfloat16* row, Index first, Index width, bool is_right,
                                        const Pack<float>& values) {
  Pack<float> middle, low;
  for (int i = 0; i < kPack; ++i) {
    middle.at[i] = values.at[i] - round_to_bfloat16(values.at[i]);
    low.at[i] = middle.at[i] - round_to_bfloat16(middle.at[i]);
  }
  // Storing rounds, so `values` serves as the high term.
  const auto store = [&](int term, const Pack<float>& left, const Pack<float>& right) {
    store_pack(row + term * width, first, width, is_right ? Pack<float>(right) : Pack<float>(left));
  };
  store(0, low, values);
  store(1, values, low);
  store(2, middle, middle);
  store(3, middle, values);
  store(4, values, middle);
  store(5, values, values);
}

void to_bfloat16(Launch launch, Input x, Index term_count, bool is_right, Matrix<Bfloat16> out) {
  const Index width = out.columns / term_count, pack_count = width / kPack;
  for_each_item(launch, out.rows * pack_count, [=] KG_DEVICE(Index item) {
    const Index row = item / pack_count, first = item % pack_count * kPack;
    const Pack<float> values =
        row < x.rows ? load_pack(x[row], first, x.columns, 0) : Pack<float>{};
    if (term_count == 1) return store_pack(out[row], first, width, values);
    store_split_terms(out[row], first, width, is_right, values);
  });
}

void sanitize_ids(Launch launch, Ids ids, Index limit, Vector<Index> out) {
  const Faults faults = launch.faults;
  for_each_item(launch, ids.size, [=] KG_DEVICE(Index i) {
    out[i] = faults.check_range(ids[i], limit) ? ids[i] : 0;
  });
}

void add_atomically(Launch launch, Input x, Output out) {
  launch_warps(launch, x.rows, [=] KG_DEVICE(Index row) {
    const float* from = x[row];
    float* to = out[row];
    for (Index first = get_lane_id(); first < x.columns; first += kPack * kWarpSize) {
      Pack<float> values;  // all loads are issued before the first use
      for (int i = 0; i < kPack; ++i) {
        values.at[i] = from[min(first + i * kWarpSize, x.columns - 1)];
      }
      for (int i = 0; i < kPack; ++i) {
        if (first + i * kWarpSize < x.columns) atomic_add(to + first + i * kWarpSize, values.at[i]);
      }
    }
  });
}

template <class T>
void add_column_sums(Launch launch, Matrix<const T> x, Vector<float> sums) {
  constexpr int kRowsPerThread = 32, kBatch = 8;  // rows for each thread, and loads in flight
  const Index pack_count = ceil_div(x.columns, kPack);
  for_each_item(launch, ceil_div(x.rows, kRowsPerThread) * pack_count, [=] KG_DEVICE(Index item) {
    const Index first = item % pack_count * kPack, first_row = item / pack_count * kRowsPerThread;
    Pack<float> total{};
    for (Index row = first_row; row < first_row + kRowsPerThread; row += kBatch) {
      Pack<T> packs[kBatch];
      for (int i = 0; i < kBatch; ++i) {
        packs[i] = *reinterpret_cast<const Pack<T>*>(x[min(row + i, x.rows - 1)] + first);
      }
      for (int i = 0; i < kBatch; ++i) {
        for (int j = 0; j < kPack; ++j)
          total.at[j] += row + i < x.rows ? to_float(packs[i].at[j]) : 0;
      }
    }
    for (int j = 0; j < kPack; ++j) {
      if (first + j < x.columns) atomic_add(sums.data + first + j, total.at[j]);
    }
  });
}

void column_sums_float32(Launch launch, Input x, Vector<float> sums) {
  add_column_sums(launch, x, sums);
}

void column_sums_bfloat16(Launch launch, Matrix<const Bfloat16> x, Vector<float> sums) {
  add_column_sums(launch, x, sums);
}

}  // namespace kgfast
