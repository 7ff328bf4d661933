#include "simd/least_squares.hpp"

#include "simd/vectors.hpp"

namespace steelyard::STEELYARD_ISA {
namespace {

using Pair = DoubleWord<Vector>;

constexpr int tile = has_32_registers ? 3 : 2;
static_assert(2 * tile <= scratch_columns && 2 * tile < double_double_scratch_per_column && width <= row_padding);

XSIMD_INLINE Vector load(const double* panel, Index column, Index row) {
  return Vector::load_aligned(panel + column * panel_pitch + row);
}

void update_max_deviations(const double* panel, Index m, const double* shift, const double* weights, Index n_rows,
                           double* max_deviation) {
  alignas(64) double roots[panel_rows];
  for (Index r = 0; r < n_rows; r += width) xsimd::sqrt(xsimd::abs(load(weights, 0, r))).store_aligned(roots + r);
  for (Index c = 0; c < m; ++c) {
    Vector maximum = max_deviation[c];
    for (Index r = 0; r < n_rows; r += width) {
      const Vector size = load(roots, 0, r) * xsimd::abs(load(panel, c, r) - shift[c]);
      maximum =
          xsimd::select(size > maximum, size, maximum);  // skips NaN, which shows in the sums if its weight is non-zero
    }
    max_deviation[c] = xsimd::reduce_max(maximum);
  }
}

void split_panel(double* panel, Index m, const double* shift, const double* scale, const double* weights,
                 Index n_rows) {
  for (Index c = 0; c < m; ++c) {
    const Vector minus_shift = -shift[c], factor = scale[c];
    for (Index r = 0; r < n_rows; r += width) {
      const Pair a =
          add_exactly(xsimd::select(load(weights, 0, r) == 0.0, -minus_shift, load(panel, c, r)), minus_shift);
      (a.hi * factor).store_aligned(panel + c * panel_pitch + r);
      (a.lo * factor).store_aligned(panel + (m + c) * panel_pitch + r);
    }
  }
}

// Adds a * b to a sum whose high half stays within a factor of two of its start. The step it takes is then an exact
// difference, so the rounding error is obtained with one more operation, where a general sum needs five. If `is_short`,
// b has no low half, which saves a quarter of the multiplications.
template <bool is_short>
XSIMD_INLINE void add_product(Pair& sum, Pair a, Pair b) {
  const Vector hi = xsimd::fma(a.hi, b.hi, sum.hi), step = hi - sum.hi;
  Vector rounding_error;
  if constexpr (has_fma) {
    rounding_error = xsimd::fms(a.hi, b.hi, step);
  } else {
    const Pair product = multiply_exactly(a.hi, b.hi);
    rounding_error = (product.hi - step) + product.lo;
  }
  if constexpr (!is_short) rounding_error = xsimd::fma(a.hi, b.lo, rounding_error);
  sum = {hi, sum.lo + xsimd::fma(a.lo, b.hi, rounding_error)};
}

// Sums `size` weighted columns, from `first` on, times columns [j0, j0 + n_right), into `size` rows of m. By
// Cauchy-Schwarz no partial sum exceeds norm_i norm_j, so each starts at four times that. After subtracting that start,
// the lanes sum without rounding.
template <bool is_short, int size, int n_right>
void sum_tile(const double* weighted, const double* panel, Index m, Index first, Index j0, Index n_rows,
              const double* norms, DoubleDouble* strip) {
  const auto start = [&](int i, int j) { return Vector(4 * norms[first + i] * norms[j0 + j]); };
  Pair sum[size][n_right];
  for (int i = 0; i < size; ++i)
    for (int j = 0; j < n_right; ++j) sum[i][j] = {start(i, j), 0.0};
  const double *right_hi = panel + j0 * panel_pitch, *right_lo = right_hi + m * panel_pitch;
  for (Index r = 0; r < n_rows; r += width) {
#pragma GCC unroll 4
    for (int j = 0; j < n_right; ++j) {
      const Pair b{load(right_hi, j, r), load(right_lo, j, r)};
#pragma GCC unroll 4
      for (int i = 0; i < size; ++i) {
        add_product<is_short>(sum[i][j], {load(weighted, i, r), load(weighted, tile + i, r)}, b);
      }
    }
  }
#pragma GCC unroll 4
  for (int i = 0; i < size; ++i) {
#pragma GCC unroll 4
    for (int j = 0; j < n_right; ++j) {
      strip[i * m + j0 + j] = {xsimd::reduce_add(sum[i][j].hi - start(i, j)), xsimd::reduce_add(sum[i][j].lo)};
    }
  }
}

template <bool is_short, int size>
void add_strip(Index first, Index n_strip, const double* panel, Index m, const double* weights, Index n_rows,
               double* weighted, const double* norms, DoubleDouble* __restrict strip, DoubleDouble* __restrict sums) {
  if constexpr (size > 1) {
    if (n_strip < size)
      return add_strip<is_short, size - 1>(first, n_strip, panel, m, weights, n_rows, weighted, norms, strip, sums);
  }
  for (int i = 0; i < size; ++i) {
    for (Index r = 0; r < n_rows; r += width) {
      const Vector w = load(weights, 0, r);
      const Pair product = multiply_exactly(w, load(panel, first + i, r));
      product.hi.store_aligned(weighted + i * panel_pitch + r);
      xsimd::fma(w, load(panel, m + first + i, r), product.lo).store_aligned(weighted + (tile + i) * panel_pitch + r);
    }
  }
  sum_tile<is_short, size, size>(weighted, panel, m, first, first, n_rows, norms, strip);
  for (Index j = first + size; j < m; j += tile) {
    for (int i = 0; i < size; ++i) prefetch(sums + (first + i) * m + j, 0);
    sum_tile<is_short, size, tile>(weighted, panel, m, first, j, n_rows, norms, strip);
  }
  // Outside the tiles, these additions can be vectorized.
  for (int i = 0; i < size; ++i) {
    DoubleDouble* const row = sums + (first + i) * m;
    for (Index j = first; j < m; ++j) row[j] = row[j] + strip[i * m + j];
  }
}

void accumulate(const double* panel, Index m, const double* weights, Index n_rows, double* scratch,
                DoubleDouble* sums) {
  double* norms = scratch + scratch_columns * panel_pitch;
  DoubleDouble* strip = reinterpret_cast<DoubleDouble*>(norms + m);
  Vector::batch_bool_type has_low(false);
  for (Index c = 0; c < m; ++c) {
    Vector sum = 0.0;
    for (Index r = 0; r < n_rows; r += width) {
      sum += xsimd::abs(load(weights, 0, r) * load(panel, c, r) * load(panel, c, r));
      has_low = has_low | (load(panel, m + c, r) != 0.0);
    }
    const double magnitude = xsimd::reduce_add(sum);
    sums[m * m + c].hi += magnitude;
    norms[c] = std::sqrt(magnitude);
  }
  const auto add = xsimd::any(has_low) ? add_strip<false, tile> : add_strip<true, tile>;
  for (Index first = 0, size = (m - 1) % tile + 1; first < m; first += size, size = tile) {
    add(first, size, panel, m, weights, n_rows, scratch, norms, strip, sums);
  }
}

template <int n_vectors>
void eliminate_vectors(double* out, const double* factors, const double* row, MatrixRows rows) {
  Vector sum[n_vectors];
  for (int v = 0; v < n_vectors; ++v) sum[v] = Vector::load_unaligned(out + v * width);
  for (Index j = 0; j < rows.count; ++j, row += rows.pitch) {
    const Vector factor = -factors[j];
    for (int v = 0; v < n_vectors; ++v) sum[v] = xsimd::fma(factor, Vector::load_unaligned(row + v * width), sum[v]);
  }
  for (int v = 0; v < n_vectors; ++v) sum[v].store_unaligned(out + v * width);
}

void eliminate(double* out, Index length, const double* factors, MatrixRows rows) {
  Index i = 0;
  for (; i + 8 * width <= length; i += 8 * width) eliminate_vectors<8>(out + i, factors, rows.first + i, rows);
  for (; i + 2 * width <= length; i += 2 * width) eliminate_vectors<2>(out + i, factors, rows.first + i, rows);
  for (; i < length; i += width) eliminate_vectors<1>(out + i, factors, rows.first + i, rows);
}

template <int n_vectors>
void eliminate_pairs(double* out, const DoubleDouble* factors, const double* row, MatrixRows rows) {
  const auto pair_at = [&](const double* hi) {
    return Pair{Vector::load_unaligned(hi), Vector::load_unaligned(hi + rows.plane)};
  };
  Pair sum[n_vectors];
  for (int v = 0; v < n_vectors; ++v) sum[v] = pair_at(out + v * width);
  for (Index j = 0; j < rows.count; ++j, row += rows.pitch) {
    const Pair a{-factors[j].hi, -factors[j].lo};
#pragma GCC unroll 4
    for (int v = 0; v < n_vectors; ++v) {
      const Pair b = pair_at(row + v * width), product = multiply_exactly(a.hi, b.hi);
      sum[v] = sum[v] + Pair{product.hi, xsimd::fma(a.lo, b.hi, xsimd::fma(a.hi, b.lo, product.lo))};
    }
  }
  for (int v = 0; v < n_vectors; ++v) {
    sum[v].hi.store_unaligned(out + v * width);
    sum[v].lo.store_unaligned(out + rows.plane + v * width);
  }
}

void eliminate_double_double(double* out, Index length, const DoubleDouble* factors, MatrixRows rows) {
  Index i = 0;
  for (; i + 4 * width <= length; i += 4 * width) eliminate_pairs<4>(out + i, factors, rows.first + i, rows);
  for (; i < length; i += width) eliminate_pairs<1>(out + i, factors, rows.first + i, rows);
}

}  // namespace

const LeastSquaresKernels least_squares_kernels{update_max_deviations, split_panel, accumulate, eliminate,
                                                eliminate_double_double};

}  // namespace steelyard::STEELYARD_ISA
