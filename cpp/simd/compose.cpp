#include "simd/compose.hpp"

#include <cmath>
#include <type_traits>

#include "simd/vectors.hpp"

namespace steelyard::STEELYARD_ISA {
namespace {

// Enough independent vectors to hide the latency of exp.
constexpr int unroll = 8;

constexpr double ln_2 = 0x1.62e42fefa39efp-1;

// 1 + x + x^2 p(x), highest power first, where p interpolates at the Chebyshev points of |x| < ln(2) / 2.
// They are within 2e-17 and 2e-8 of e^x.
constexpr double double_series[] = {2.510038319586702e-08,
                                    2.7620085455018414e-07,
                                    2.7557268464831627e-06,
                                    2.4801521302241082e-05,
                                    0.00019841269863050506,
                                    0.001388888891720967,
                                    0.008333333333330063,
                                    0.041666666666624136,
                                    0.16666666666666669,
                                    0.5000000000000001,
                                    1,
                                    1};
constexpr double float_series[] = {
    0.0013926181810489343, 0.008363177629994445, 0.041666554627878084, 0.16666576998242924, 0.5, 1, 1};

// Multiplies each x by 2^k, for integer k in [-1100, 1100].
template <int n>
void scale_by_powers_of_two(Vector (&x)[n], const Vector (&k)[n]) {
#if XSIMD_WITH_AVX512F
  for (int i = 0; i < n; ++i) x[i] = _mm512_scalef_pd(x[i], k[i]);
#else
  const auto power_of_two = [](Vector biased) {
    return xsimd::bitwise_cast<double>(xsimd::bitwise_cast<std::uint64_t>(biased) << 52);
  };
  constexpr double bias = integer_shift + 1023;
  Vector squares(0);
  for (int i = 0; i < n; ++i) squares = xsimd::fma(k[i], k[i], squares);
  if (xsimd::all(squares < 1e6)) [[likely]] {
    for (int i = 0; i < n; ++i) x[i] *= power_of_two(k[i] + bias);
  } else {  // in two halves, since 2^k itself may not be a normal double
    for (int i = 0; i < n; ++i) {
      const Vector half = xsimd::fma(k[i], Vector(0.5), Vector(bias));
      x[i] = x[i] * power_of_two(half) * power_of_two(k[i] - (half - bias) + bias);
    }
  }
#endif
}

// Replaces each x by e^x, within 2 ulp of a T from the subnormals to the largest double. NaN gives an unspecified
// value. Each step is taken on all vectors before the next, which keeps the processor's pipelines full.
template <class T, int n>
void exponentiate(Vector (&x)[n]) {
  constexpr bool is_double = std::is_same_v<T, double>;
  constexpr const double* coefficients = is_double ? +double_series : +float_series;
  constexpr int n_terms = (is_double ? sizeof double_series : sizeof float_series) / sizeof(double);
  Vector k[n], series[n];
  for (int i = 0; i < n; ++i) x[i] = xsimd::min(xsimd::max(x[i], Vector(-750)), Vector(710));
  for (int i = 0; i < n; ++i) k[i] = xsimd::fma(x[i], Vector(0x1.71547652b82fep0), Vector(integer_shift));
  for (int i = 0; i < n; ++i) k[i] -= integer_shift;
  if constexpr (is_double) {
    // x - k ln 2. The first part of ln 2 is short enough for its product to be exact.
    for (int i = 0; i < n; ++i) x[i] = xsimd::fma(k[i], Vector(-0x1.62e42feep-1), x[i]);
    for (int i = 0; i < n; ++i) x[i] = xsimd::fma(k[i], Vector(-0x1.a39ef35793c76p-33), x[i]);
  } else {
    for (int i = 0; i < n; ++i) x[i] = xsimd::fma(k[i], Vector(-ln_2), x[i]);
  }
  for (int i = 0; i < n; ++i) series[i] = coefficients[0];
#pragma GCC unroll 12
  for (int term = 1; term < n_terms; ++term) {
    for (int i = 0; i < n; ++i) series[i] = xsimd::fma(series[i], x[i], Vector(coefficients[term]));
  }
  scale_by_powers_of_two(series, k);
  for (int i = 0; i < n; ++i) x[i] = series[i];
}

// Replaces each u in [0, 1] by log(1 + u), as 2 atanh(s) with |s| < 0.172, plus ln 2 where 1 + u was halved.
template <int n>
void apply_log1p(Vector (&u)[n]) {
  Vector s[n], series[n];
  for (int i = 0; i < n; ++i) {
    const Vector halved = xsimd::select(u[i] > 0.414, Vector(1), Vector(0));
    s[i] = (u[i] - halved) / (u[i] + (halved + 2.0));
    u[i] = halved * ln_2;
    series[i] = 2. / 21;
  }
#pragma GCC unroll 10
  for (int power = 19; power > 0; power -= 2) {
    for (int i = 0; i < n; ++i) series[i] = xsimd::fma(series[i], s[i] * s[i], Vector(2. / power));
  }
  for (int i = 0; i < n; ++i) u[i] = xsimd::fma(series[i], s[i], u[i]);
}

// Unlike xsimd::min, this propagates NaN.
Vector clip_above(Vector x, double cap) {
#if XSIMD_WITH_AVX512F
  return _mm512_min_pd(Vector(cap), x);
#elif XSIMD_WITH_AVX
  return _mm256_min_pd(Vector(cap), x);
#else
  return xsimd::select(x > cap, Vector(cap), x);
#endif
}

// Turns logits into log factors. Every mode propagates NaN.
template <int n>
void apply_mode(Mode mode, Vector (&logits)[n]) {
  if (mode == Mode::inverse_lr) {
    for (Vector& f : logits) f = -f;
  } else if (mode == Mode::identity) {
    for (Vector& f : logits) f = xsimd::select(xsimd::isnan(f), f, Vector(0));
  } else if (mode != Mode::lr) {
    const double sign = mode == Mode::direct ? 1 : -1;  // of log sigmoid(f) = min(f, 0) - log(1 + e^-|f|)
    Vector tails[n];
    for (int i = 0; i < n; ++i) tails[i] = -xsimd::abs(logits[i]);
    exponentiate<double>(tails);
    apply_log1p(tails);
    for (int i = 0; i < n; ++i) logits[i] = (clip_above(logits[i], 0) - tails[i]) * sign;
  }
}

// Composes n vectors from `row` on, each of `count` rows. Returns whether every row is valid.
template <int n, class In, class Out>
bool compose_vectors(const RatioSpec& spec, double offset, double log_max_ratio, const In* const* logits,
                     const In* prior, Index row, Index count, Out* out) {
  Vector sums[n];
  for (Vector& sum : sums) sum = offset;
  for (Index stage = 0; stage < spec.n_factors; ++stage) {
    const Factor factor = spec.factors[stage];
    const In* const in = logits[stage] + row;
    Vector values[n];
    for (int i = 0; i < n; ++i) {
      if (i * width * sizeof(In) % 64 == 0) prefetch(in + i * width);
      values[i] = load_partial(in + i * width, count, *in) * factor.inverse_temperature;
    }
    apply_mode(factor.mode, values);
    for (int i = 0; i < n; ++i)
      sums[i] = xsimd::fma(clip_above(values[i], factor.log_max), Vector(factor.power), sums[i]);
  }
  Vector::batch_bool_type is_invalid(false);
  for (int i = 0; i < n; ++i) is_invalid = is_invalid | xsimd::isnan(sums[i]);
  if (xsimd::any(is_invalid)) return false;

  if (spec.as_log) {
    for (int i = 0; i < n; ++i) store_partial(clip_above(sums[i], log_max_ratio), count, out + row + i * width);
    return true;
  }
  exponentiate<Out>(sums);
  for (int i = 0; i < n; ++i) sums[i] = clip_above(sums[i], spec.max_ratio) * spec.scale;
  Vector zeros(0);  // NaN where a prior is not finite
  if (prior) {
    for (int i = 0; i < n; ++i) {
      if (i * width * sizeof(In) % 64 == 0) prefetch(prior + row + i * width);
      const Vector p = load_partial(prior + row + i * width, count);
      sums[i] = xsimd::select(p == 0.0, p, p * sums[i]);  // zero even where the ratio overflowed
      zeros = xsimd::fma(p, Vector(0), zeros);
    }
  }
  for (int i = 0; i < n; ++i) store_partial(sums[i], count, out + row + i * width);
  return !xsimd::any(xsimd::isnan(zeros));
}

template <class In, class Out>
[[gnu::flatten]] Index compose(const RatioSpec& spec_argument, const In* const* logits, const In* prior, Index n_rows,
                               Out* out) {
  const RatioSpec spec = spec_argument;
  const double log_max_ratio = spec.as_log ? std::log(spec.max_ratio) : 0;
  double offset = 0;
  for (Index stage = 0; stage < spec.n_factors; ++stage) offset += spec.factors[stage].offset;
  Index row = 0;
  while (row + unroll * width <= n_rows &&
         compose_vectors<unroll>(spec, offset, log_max_ratio, logits, prior, row, width, out)) {
    row += unroll * width;
  }
  // The remainder is processed one vector at a time, and a vector with an invalid row one row at a time.
  for (Index step = width; row < n_rows;) {
    const Index count = n_rows - row < step ? n_rows - row : step;
    if (compose_vectors<1>(spec, offset, log_max_ratio, logits, prior, row, count, out)) {
      row += count;
    } else if (count == 1) {
      return row;
    } else {
      step = 1;
    }
  }
  return -1;
}

}  // namespace

const ComposeKernels compose_kernels{compose<double, double>, compose<double, float>, compose<float, float>};

}  // namespace steelyard::STEELYARD_ISA
