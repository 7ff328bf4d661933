#include "simd/transforms.hpp"

#include <cstring>

#include "simd/search.hpp"
#include "simd/vectors.hpp"

namespace steelyard::STEELYARD_ISA {
namespace {

constexpr int vectors = search_vectors<double>;

Vector clamp(Vector x, double low, double high) {
  return xsimd::select(x < low, Vector(low), xsimd::select(x > high, Vector(high), x));
}

void scale_column(const double* x, double shift, double scale, Index n_rows, double* out) {
  for (Index i = 0; i < n_rows; i += width) ((Vector::load_aligned(x + i) - shift) / scale).store_aligned(out + i);
}

void round_ties(const double* x, double scale, double tolerance, double limit, Index n_rows, double* out) {
  for (Index i = 0; i < n_rows; ++i) out[i] = static_cast<float>(x[i]);
  for (Index i = 0; i < n_rows; i += width) {
    const auto single = Vector::load_aligned(out + i), size = xsimd::abs(single);
    const auto decimal = xsimd::nearbyint(single * scale) / scale;
    const auto rounded = xsimd::select(xsimd::abs(decimal - single) <= size * tolerance, decimal, single);
    xsimd::select(size < limit, rounded, Vector::load_aligned(x + i)).store_aligned(out + i);
  }
}

void evaluate_indicator(const double* x, double value, Index n_rows, double* out) {
  for (Index i = 0; i < n_rows; i += width) {
    const auto values = Vector::load_aligned(x + i);
    const auto matches = value == value ? values == value : xsimd::isnan(values);
    xsimd::select(matches, Vector(1), Vector(0)).store_aligned(out + i);
  }
}

template <class Next>
[[gnu::always_inline]] inline void set_each(Vector* values, const double* x, Next&& next) {
#pragma GCC unroll 8
  for (int v = 0; v < vectors; ++v) values[v] = next(Vector::load_aligned(x + v * width), v);
}

[[gnu::always_inline]] inline void store_each(const Vector* values, double* out) {
#pragma GCC unroll 8
  for (int v = 0; v < vectors; ++v) values[v].store_aligned(out + v * width);
}

#ifndef __AVX512F__
struct Pairs {
  Vector first, second;
};

// Loads table[Stride * index] and the next entry for each lane, which is several times faster than two gathers.
template <int Stride, class Integer>
[[gnu::always_inline]] inline Pairs load_pairs(const double* table, const Integer* index) {
  const auto get_pointer = [&](int lane) { return table + Stride * Index{index[lane]}; };
#ifdef __AVX2__
  const __m256d even = _mm256_loadu2_m128d(get_pointer(2), get_pointer(0));
  const __m256d odd = _mm256_loadu2_m128d(get_pointer(3), get_pointer(1));
  return {_mm256_unpacklo_pd(even, odd), _mm256_unpackhi_pd(even, odd)};
#else
  const auto even = Vector::load_unaligned(get_pointer(0)), odd = Vector::load_unaligned(get_pointer(1));
  return {xsimd::zip_lo(even, odd), xsimd::zip_hi(even, odd)};
#endif
}

// Searches in float32, whose tables fit in registers. Returns false if that gave a row a knot above its value, which is
// the only error that monotonic rounding can cause.
bool evaluate_rounded_tile(const CurveTables& curve, const double* x, double* out) {
  alignas(64) float rounded[search_rows];
  alignas(64) std::int32_t index[search_rows];
  for (int i = 0; i < search_rows; ++i) rounded[i] = static_cast<float>(x[i]);
  Path<float> paths[search_vectors<float>];
  search(curve.search.rounded_cuts, curve.search.depth, rounded, paths, [](auto...) {});
  for (int v = 0; v < search_vectors<float>; ++v) paths[v].store_aligned(index + v * Lanes<float>::size);
  const Vector first(curve.first), last(curve.last), missing(*curve.missing);
  xsimd::batch_bool<double> is_below_knot(false);
#pragma GCC unroll 1
  for (int i = 0; i < search_rows; i += width) {
    const Vector at = Vector::load_aligned(x + i);
    const Vector past_knot = xsimd::clip(at, first, last) - load_pairs<1>(curve.knot, index + i).first;
    const auto [value, slope] = load_pairs<2>(curve.pairs, index + i);
    is_below_knot = is_below_knot | (past_knot < 0.0);
    xsimd::select(xsimd::isnan(at), missing, xsimd::fma(slope, past_knot, value)).store_aligned(out + i);
  }
  return xsimd::none(is_below_knot);
}
#endif

// For a table of one curve.
void evaluate_searched_tile(const CurveTables& tables, const double* x, double* out) {
  const CurveTables curve = tables;
#ifndef __AVX512F__
  if (curve.slope && evaluate_rounded_tile(curve, x, out)) return;
#endif
  const int depth = curve.search.depth;
  Path<double> paths[vectors];
  Vector value[vectors];
  search(curve.search.cuts, depth, x, paths, [](auto...) {});
  look_up(curve.value, depth, paths, value);
  if (curve.slope) {
    Vector knot[vectors], slope[vectors];
    look_up(curve.knot, depth, paths, knot);
    look_up(curve.slope, depth, paths, slope);
    set_each(value, x, [&](Vector at, int v) {
      return xsimd::fma(slope[v], xsimd::clip(at, {curve.first}, {curve.last}) - knot[v], value[v]);
    });
  }
  const Vector missing(*curve.missing);
  set_each(value, x, [&](Vector at, int v) { return xsimd::select(xsimd::isnan(at), missing, value[v]); });
  store_each(value, out);
}

void split_positions(double last_entry, Index n_rows, double* fractions, double* offsets) {
  const Index padded_rows = (n_rows + search_rows - 1) / search_rows * search_rows;  // all of them are looked up
  for (Index i = 0; i < padded_rows; i += width) {
    const Vector position = Vector::load_aligned(fractions + i);
    // Knots whose difference overflows give NaN, which must not become an index.
    const Vector knot =
        xsimd::select(position > 0.0, xsimd::min(xsimd::floor(position), Vector(last_entry)), Vector(0));
    (position - knot).store_aligned(fractions + i);
    const auto bits = xsimd::bitwise_cast<std::int64_t>(knot + knot + integer_shift);
    xsimd::bitwise_cast<double>(bits & Path<double>(0xFFFFFFFF)).store_aligned(offsets + i);
  }
}

[[gnu::always_inline]] inline void evaluate_position_tile(const CurveTables& tables, const double* fractions,
                                                          double* out) {
  const CurveTables curves = tables;
  const double* const offsets = fractions + slot_pitch;
  for (Index c = 0; c < curves.n_curves; ++c, out += search_rows) {
#ifdef __AVX512F__
    Path<double> knot[vectors];
    Vector value[vectors], slope[vectors];
    for (int v = 0; v < vectors; ++v) {
      knot[v] = xsimd::bitwise_cast<std::int64_t>(Vector::load_aligned(offsets + v * width)) >> 1;
    }
    look_up(curves.value + c * curves.pitch, curves.search.depth, knot, value);
    look_up(curves.slope + c * curves.pitch, curves.search.depth, knot, slope);
    set_each(value, fractions, [&](Vector fraction, int v) { return xsimd::fma(slope[v], fraction, value[v]); });
    store_each(value, out);
#else
#pragma GCC unroll 8
    for (int i = 0; i < search_rows; i += width) {
      std::int64_t index[width];
      for (int lane = 0; lane < width; ++lane) std::memcpy(index + lane, offsets + i + lane, sizeof(double));
      const auto [value, slope] = load_pairs<1>(curves.pairs + c * curves.pitch, index);
      xsimd::fma(slope, Vector::load_aligned(fractions + i), value).store_aligned(out + i);
    }
#endif
  }
}

// Writes `search_rows` values of each curve in turn. NaN passes no comparison, and so keeps its first value.
[[gnu::always_inline]] inline void evaluate_curve_tile(const CurveTables& curves, const double* x, double* out) {
  if (curves.uses_position) return evaluate_position_tile(curves, x, out);
  if (!curves.n_scanned) return evaluate_searched_tile(curves, x, out);
  const Index last = curves.n_scanned - 1;
  for (Index c = 0; c < curves.n_curves; ++c) {
    const double *values = curves.value + c * curves.pitch, *slopes = curves.slope + c * curves.pitch;
    const Vector missing(curves.missing[c]), lowest(values[0]), end(curves.last), highest(values[last]);
    Vector value[vectors];
    set_each(value, x, [&](Vector at, int) { return xsimd::select(xsimd::isnan(at), missing, lowest); });
    for (Index k = 0; k < last; ++k) {
      const Vector knot(curves.knot[k]), start(values[k]), slope(slopes[k]);
      set_each(value, x, [&](Vector at, int v) {
        return xsimd::select(at >= knot, xsimd::fma(slope, at - knot, start), value[v]);
      });
    }
    set_each(value, x, [&](Vector at, int v) { return xsimd::select(at >= end, highest, value[v]); });
    store_each(value, out + c * search_rows);
  }
}

void evaluate_curve(const CurveTables& tables, const double* x, Index n_rows, double* out) {
  for (Index i = 0; i < n_rows; i += search_rows) evaluate_curve_tile(tables, x + i, out + i);
}

// The curves are evaluated one tile at a time, so that the terms read them from the L1 cache.
void evaluate_polynomial(const PolynomialTables& tables, const double* const* columns, Index n_rows, double* out,
                         double* scratch) {
  const auto [groups, group_columns, n_groups, n_curves, products, coefficients, n_products, constant] = tables;
  for (Index i = 0; i < n_rows; i += search_rows) {
    for (Index g = 0, c = 0; g < n_groups; c += groups[g++].n_curves) {
      evaluate_curve_tile(groups[g], columns[group_columns[g]] + i, scratch + c * search_rows);
    }
    const std::int32_t* next = products;
    const double* coefficient = coefficients;
    const auto read_factor = [&] {
      const Index f = *next++;
      return f < n_curves ? scratch + f * search_rows : columns[f - n_curves] + i;
    };
    for (int v = 0; v < vectors; ++v) Vector(constant).store_aligned(out + i + v * width);
    for (Index p = 0; p < n_products; ++p) {
      Vector product[vectors];
      for (auto& part : product) part = 0;
      for (std::int32_t n_terms = *next++; n_terms > 0; --n_terms) {
        const Vector weight(*coefficient++);
        set_each(product, read_factor(), [&](Vector factor, int v) { return xsimd::fma(factor, weight, product[v]); });
      }
      for (std::int32_t n_factors = *next++; n_factors > 0; --n_factors) {
        set_each(product, read_factor(), [&](Vector factor, int v) { return factor * product[v]; });
      }
      set_each(product, out + i, [&](Vector total, int v) { return total + product[v]; });
      store_each(product, out + i);
    }
  }
}

void sum_columns(const double* const* columns, const double* weights, Index n_columns, double offset, double low,
                 double high, Index n_rows, double* out) {
  for (Index i = 0; i < n_rows; i += vectors * width) {
    Vector total[vectors];
    for (auto& part : total) part = offset;
    for (Index c = 0; c < n_columns; ++c) {
      for (int v = 0; v < vectors; ++v) {
        total[v] = xsimd::fma(Vector(weights[c]), Vector::load_aligned(columns[c] + i + v * width), total[v]);
      }
    }
    for (int v = 0; v < vectors; ++v) clamp(total[v], low, high).store_aligned(out + i + v * width);
  }
}

Index count_outside(const double* columns, Index pitch, const double* lows, const double* highs, Index n_columns,
                    Index n_rows) {
  Index count = 0;
  for (Index i = 0; i < n_rows; i += width) {
    xsimd::batch_bool<double> outside(false);
    for (Index c = 0; c < n_columns; ++c) {
      const auto x = Vector::load_aligned(columns + c * pitch + i);
      outside = outside | (x < lows[c]) | (x > highs[c]);
    }
    const Index n_lanes = n_rows - i < width ? n_rows - i : width;
    for (auto rows = outside.mask() & ((1u << n_lanes) - 1); rows; rows &= rows - 1) ++count;
  }
  return count;
}

Index count_leading_finite(const double* x, Index n_rows) {
  Index i = 0;
  while (i + width <= n_rows && xsimd::all(xsimd::isfinite(Vector::load_aligned(x + i)))) i += width;
  while (i < n_rows && x[i] - x[i] == 0) ++i;
  return i;
}

}  // namespace

const TransformKernels transform_kernels{scale_column,   round_ties,      evaluate_indicator,
                                         evaluate_curve, split_positions, evaluate_polynomial,
                                         sum_columns,    count_outside,   count_leading_finite};

}  // namespace steelyard::STEELYARD_ISA
