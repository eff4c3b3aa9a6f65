// Vectorized loads and stores of eight adjacent elements. Scalar loads leave most of the memory
// bandwidth unused.
#pragma once

#include <cstring>

#include "cuda/thread_group.h"

namespace kgfast {

constexpr int kPack = 8;

template <class T>
struct alignas(min<std::size_t>(16, kPack * sizeof(T))) Pack {
  T at[kPack];
};

KG_DEVICE inline float to_float(float value) { return value; }
KG_DEVICE inline float to_float(Bfloat16 value) {
  const std::uint32_t bits = std::uint32_t{value.bits} << 16;
  float wide;
  memcpy(&wide, &bits, sizeof wide);
  return wide;
}

KG_DEVICE inline void store_rounded(float& to, float value) { to = value; }
// Rounds to the nearest, and ties to even.
KG_DEVICE inline void store_rounded(Bfloat16& to, float value) {
  std::uint32_t bits;
  memcpy(&bits, &value, sizeof bits);
  to.bits = value != value ? 0x7FFF : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
}

KG_DEVICE inline float round_to_bfloat16(float value) {
  Bfloat16 rounded;
  store_rounded(rounded, value);
  return to_float(rounded);
}

template <class T>
KG_DEVICE Pack<T> convert_pack(const Pack<float>& pack) {
  Pack<T> converted;
#if __CUDA_ARCH__ >= 800
  if constexpr (sizeof(T) == sizeof(Bfloat16)) {  // one instruction rounds two values
    for (int i = 0; i < kPack; i += 2) {
      std::uint32_t pair;
      asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(pack.at[i + 1]), "f"(pack.at[i]));
      memcpy(&converted.at[i], &pair, sizeof pair);
    }
  } else
#endif
  {
    for (int i = 0; i < kPack; ++i) store_rounded(converted.at[i], pack.at[i]);
  }
  return converted;
}

template <class T>
KG_DEVICE bool is_aligned_pack(const T* address, Index remaining) {
  return remaining >= kPack && reinterpret_cast<std::uintptr_t>(address) % alignof(Pack<T>) == 0;
}

// From element `first` of a row of `count`. Elements past its end get `missing`.
template <class T>
KG_DEVICE Pack<float> load_pack(const T* row, Index first, Index count, float missing) {
  Pack<float> pack;
  if (is_aligned_pack(row + first, count - first)) {
    const Pack<T> stored = *reinterpret_cast<const Pack<T>*>(row + first);
    for (int i = 0; i < kPack; ++i) pack.at[i] = to_float(stored.at[i]);
    return pack;
  }
  for (int i = 0; i < kPack; ++i) {
    pack.at[i] = first + i < count ? to_float(row[first + i]) : missing;
  }
  return pack;
}

template <class T>
KG_DEVICE void store_pack(T* row, Index first, Index count, const Pack<float>& pack) {
  const Pack<T> stored = convert_pack<T>(pack);
  if (is_aligned_pack(row + first, count - first)) {
    *reinterpret_cast<Pack<T>*>(row + first) = stored;
    return;
  }
  for (int i = 0; i < kPack; ++i) {
    if (first + i < count) row[first + i] = stored.at[i];
  }
}

// `bias` may be absent.
template <class T>
KG_DEVICE Pack<float> load_biased(const T* row, Vector<const float> bias, Index first, Index count,
                                  float missing) {
  Pack<float> pack = load_pack(row, first, count, missing);
  if (!bias) return pack;
  const Pack<float> added = load_pack(bias.data, first, count, 0);
  for (int i = 0; i < kPack; ++i) pack.at[i] += added.at[i];
  return pack;
}

// Calls body(first) for each pack in a span of a row. A pack always goes to the same thread.
template <class Body>
KG_DEVICE void for_each_pack(ThreadGroup group, Span span, Body body) {
  group.for_each(ceil_div(span.end - span.begin, kPack),
                 [&](Index pack) { body(span.begin + pack * kPack); });
}

}  // namespace kgfast
