// Numbers of about 106 bits, each the sum of two doubles (Dekker 1971), for T a double or a vector of them.
//
// The functions are static, so each instruction set keeps its own. They need -ffp-contract=off.
#pragma once

#include <cmath>

namespace steelyard {

template <class T>
struct DoubleWord {
  T hi, lo{};
};

using DoubleDouble = DoubleWord<double>;

#if defined(__FMA__) || defined(__aarch64__)
inline constexpr bool has_fma = true;
#else
inline constexpr bool has_fma = false;
#endif

template <class T>
static inline DoubleWord<T> add_exactly(T a, T b) {
  const T sum = a + b, b_part = sum - a;
  return {sum, (a - (sum - b_part)) + (b - b_part)};
}

// Exact unless a factor exceeds 1e300 or the product's error underflows.
template <class T>
static inline DoubleWord<T> multiply_exactly(T a, T b) {
  const T product = a * b;
  if constexpr (has_fma) {
    using std::fma;
    return {product, fma(a, b, -product)};
  } else {
    const T big_a = a * 0x8000001.p0, a_hi = big_a - (big_a - a), a_lo = a - a_hi;
    const T big_b = b * 0x8000001.p0, b_hi = big_b - (big_b - b), b_lo = b - b_hi;
    return {product, (((a_hi * b_hi - product) + a_hi * b_lo) + a_lo * b_hi) + a_lo * b_lo};
  }
}

// The error is about 2^-105 of the larger operand.
template <class T>
static inline DoubleWord<T> operator+(DoubleWord<T> a, DoubleWord<T> b) {
  const DoubleWord<T> sum = add_exactly(a.hi, b.hi);
  return add_exactly(sum.hi, sum.lo + (a.lo + b.lo));
}

template <class T>
static inline DoubleWord<T> operator-(DoubleWord<T> a, DoubleWord<T> b) {
  return a + DoubleWord<T>{-b.hi, -b.lo};
}

template <class T>
static inline DoubleWord<T> operator*(DoubleWord<T> a, DoubleWord<T> b) {
  const DoubleWord<T> product = multiply_exactly(a.hi, b.hi);
  const T rest = product.lo + (a.hi * b.lo + a.lo * b.hi), hi = product.hi + rest;
  return {hi, rest - (hi - product.hi)};
}

template <class T>
static inline DoubleWord<T> operator/(DoubleWord<T> a, DoubleWord<T> b) {
  const T first = a.hi / b.hi;
  return add_exactly(first, (a - b * DoubleWord<T>{first, T(0.0)}).hi / b.hi);
}

}  // namespace steelyard
