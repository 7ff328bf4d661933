// Table lookups and binary search on vectors. For sources that are compiled once per instruction set.
#pragma once

#include <cstdint>

#include "simd/doubles.hpp"
#include "simd/model.hpp"

namespace steelyard::STEELYARD_ISA {
namespace {

template <class T>
using Lanes = xsimd::batch<T>;
template <class T>
using Path = xsimd::batch<xsimd::as_integer_t<T>>;

// The number of rows searched in parallel, to hide the latency of each step.
constexpr int search_rows = 8 * Lanes<double>::size;
template <class T>
constexpr int search_vectors = search_rows / Lanes<T>::size;

// table[index], for a table of 2^Bits entries and at least one vector. Small tables are permuted in registers,
// which is several times faster than a gather.
template <int Bits, class T>
[[gnu::always_inline]] inline Lanes<T> look_up_vector(const T* table, Path<T> index) {
  if constexpr (Bits == 0) return Lanes<T>(table[0]);
#if defined(__AVX512F__)
  constexpr int lane_bits = sizeof(T) == 8 ? 3 : 4;
  const auto low = Lanes<T>::load_unaligned(table);
  if constexpr (Bits <= lane_bits) {
    return xsimd::swizzle(low, xsimd::bitwise_cast<xsimd::as_unsigned_integer_t<T>>(index));
  } else if constexpr (Bits == lane_bits + 1 && sizeof(T) == 8) {
    return _mm512_permutex2var_pd(low, index, _mm512_loadu_pd(table + 8));
  } else if constexpr (Bits == lane_bits + 1) {
    return _mm512_permutex2var_ps(low, index, _mm512_loadu_ps(table + 16));
  } else if constexpr (Bits <= 7) {
    constexpr int half = 1 << (Bits - 1);
    const auto lower = look_up_vector<Bits - 1>(table, index), upper = look_up_vector<Bits - 1>(table + half, index);
    if constexpr (sizeof(T) == 8) {
      return _mm512_mask_blend_pd(_mm512_test_epi64_mask(index, Path<T>(half)), lower, upper);
    } else {
      return _mm512_mask_blend_ps(_mm512_test_epi32_mask(index, Path<T>(half)), lower, upper);
    }
  }
#elif defined(__AVX2__)
  if constexpr (sizeof(T) == 4 && Bits <= 3) {
    return _mm256_permutevar8x32_ps(_mm256_loadu_ps(table), index);
  } else if constexpr (sizeof(T) == 4 && Bits >= 4 && Bits <= 6) {
    return _mm256_blendv_ps(look_up_vector<Bits - 1>(table, index),
                            look_up_vector<Bits - 1>(table + (1 << (Bits - 1)), index),
                            _mm256_castsi256_ps(index << (32 - Bits)));
  }
#endif
  return Lanes<T>::gather(table, index);
}

template <int Bits, class T>
[[gnu::always_inline]] inline void look_up_vectors(const T* table, const Path<T>* paths, Lanes<T>* out) {
#pragma GCC unroll 8
  for (int v = 0; v < search_vectors<T>; ++v) out[v] = look_up_vector<Bits>(table, paths[v]);
}

// out = table[paths] for `search_rows` rows, where the table has 2^bits entries.
template <class T>
[[gnu::always_inline]] inline void look_up(const T* table, int bits, const Path<T>* paths, Lanes<T>* out) {
  switch (bits) {
    case 0:
      return look_up_vectors<0>(table, paths, out);
    case 1:
    case 2:
    case 3:
      return look_up_vectors<3>(table, paths, out);
    case 4:
      return look_up_vectors<4>(table, paths, out);
    case 5:
      return look_up_vectors<5>(table, paths, out);
    case 6:
      return look_up_vectors<6>(table, paths, out);
    case 7:
      return look_up_vectors<7>(table, paths, out);
    default:
      return look_up_vectors<31>(table, paths, out);
  }
}

// Finds the paths of `search_rows` values, and calls observe(step, vector, x, cut) for each comparison.
template <class T, class Observer>
[[gnu::always_inline]] inline void search(const T* cuts, int depth, const T* values, Path<T>* paths,
                                          Observer&& observe) {
  using Integer = xsimd::as_integer_t<T>;
#pragma GCC unroll 8
  for (int v = 0; v < search_vectors<T>; ++v) paths[v] = Path<T>(0);
  for (int step = 0; step < depth; ++step) {
    const Integer bit = Integer{1} << step;
    Lanes<T> cut[search_vectors<T>];
    look_up(cuts + bit, step, paths, cut);
#pragma GCC unroll 8
    for (int v = 0; v < search_vectors<T>; ++v) {
      const auto x = Lanes<T>::load_aligned(values + v * Lanes<T>::size);
      paths[v] = xsimd::select(xsimd::batch_bool_cast<Integer>(x >= cut[v]), paths[v] | Path<T>(bit), paths[v]);
      observe(step, v, x, cut[v]);
    }
  }
}

}  // namespace
}  // namespace steelyard::STEELYARD_ISA
