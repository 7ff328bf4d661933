// Loops and functions on vectors of doubles, for the sources in this directory only.
#pragma once

#include <cstdint>
#include <limits>

#include "simd/doubles.hpp"

namespace steelyard::STEELYARD_ISA {

inline constexpr double infinity = std::numeric_limits<double>::infinity();

// Adding this to a double below 2^51 rounds it to an integer, which then sits in the low bits.
inline constexpr double integer_shift = 0x1.8p52;

template <class Doubles = Vector>
XSIMD_INLINE Doubles load_full(const double* values) {
  return Doubles::load_unaligned(values);
}

// xsimd converts through memory, lane by lane.
template <class Doubles = Vector>
XSIMD_INLINE Doubles load_full(const float* values) {
#if XSIMD_WITH_AVX512F
  if constexpr (Doubles::size == 8) return _mm512_cvtps_pd(_mm256_loadu_ps(values));
#endif
#if XSIMD_WITH_AVX
  if constexpr (Doubles::size == 4) return _mm256_cvtps_pd(_mm_loadu_ps(values));
#endif
#if XSIMD_WITH_SSE2
  if constexpr (Doubles::size == 2) return _mm_cvtps_pd(_mm_castsi128_ps(_mm_loadu_si64(values)));
#elif XSIMD_WITH_NEON64
  return vcvt_f64_f32(vld1_f32(values));
#endif
  return Doubles::load_unaligned(values);
}

XSIMD_INLINE void store_full(Vector vector, double* out) { vector.store_unaligned(out); }

XSIMD_INLINE void store_full(Vector vector, float* out) {
#if XSIMD_WITH_AVX512F
  _mm256_storeu_ps(out, _mm512_cvtpd_ps(vector));
#elif XSIMD_WITH_AVX
  _mm_storeu_ps(out, _mm256_cvtpd_ps(vector));
#elif XSIMD_WITH_NEON64
  vst1_f32(out, vcvt_f32_f64(vector));
#else
  vector.store_unaligned(out);
#endif
}

// Loads `count` <= width values, and `filler` in the other lanes.
template <class T>
inline Vector load_partial(const T* values, Index count, double filler = 0) {
  if (count == width) return load_full(values);
  double padded[width];
  for (Index i = 0; i < width; ++i) padded[i] = i < count ? values[i] : filler;
  return load_full(padded);
}

template <class T>
inline void store_partial(Vector vector, Index count, T* out) {
  if (count == width) return store_full(vector, out);
  T padded[width];
  store_full(vector, padded);
  for (Index i = 0; i < count; ++i) out[i] = padded[i];
}

// Calls body(first, count) on each full vector of [0, n), then on the remainder. The tail goes through the same
// arithmetic as the others, so a row's bits do not depend on its position.
template <class Body>
[[gnu::flatten]] inline void for_each_vector(Index n, Body&& body) {
  Index first = 0;
  for (; first + width <= n; first += width) body(first, width);
  if (first < n) body(first, n - first);
}

// Prefetches the cache line at `base + bytes`, which may lie outside any array. The default suits a sequential pass.
inline void prefetch([[maybe_unused]] const void* base, [[maybe_unused]] Index bytes = 2048) {
#ifdef __GNUC__
  __builtin_prefetch(reinterpret_cast<const void*>(reinterpret_cast<std::uintptr_t>(base) + bytes));
#endif
}

}  // namespace steelyard::STEELYARD_ISA
