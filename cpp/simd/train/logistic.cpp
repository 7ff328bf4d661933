#include "simd/train/logistic.hpp"

#include "simd/vectors.hpp"

namespace steelyard::STEELYARD_ISA {
namespace {

double compute_cross_entropy(const double* logits, const double* ys, const double* ws, Index n_rows, double* slope,
                             double* curvature) {
  Vector loss(0);
  for_each_vector(n_rows, [&](Index first, Index count) {
    const Vector logit = load_partial(logits + first, count), y = load_partial(ys + first, count);
    const Vector w = load_partial(ws + first, count);
    const Vector tail = xsimd::exp(xsimd::max(-xsimd::abs(logit), Vector(-69))), larger = 1.0 / (1.0 + tail);
    const Vector smaller = tail * larger;
    loss += w * (xsimd::max(logit, Vector(0)) - y * logit - xsimd::log(larger));
    store_partial(w * xsimd::select(logit > 0, (1.0 - y) - smaller, smaller - y), count, slope + first);
    store_partial(w * larger * smaller, count, curvature + first);
  });
  return xsimd::reduce_add(loss);
}

using Floats = xsimd::make_sized_batch_t<float, (width > 2 ? quadratic_multiple : 4)>;
constexpr Index lanes = Floats::size;
constexpr int group_rows = 4;  // they share each load of a coefficient, and each store of its gradient

// Points `x` at a group of rows. Past `end`, the last row is repeated.
XSIMD_INLINE void locate_rows(const QuadraticRows& rows, Index first, Index end, const float** x) {
  for (int r = 0; r < group_rows; ++r)
    x[r] = rows.table + rows.row_indices[first + r < end ? first + r : end - 1] * rows.pitch;
}

void compute_quadratic_logits(const QuadraticRows& rows, Index first, Index count, const float* coefficients,
                              double* out) {
  constexpr Index prefetch_distance = 2 * group_rows;
  const float* const matrix = coefficients + rows.pitch;
  for (Index row = 0; row < count; row += group_rows) {
    const float *x[group_rows], *upcoming[group_rows];
    locate_rows(rows, first + row, first + count, x);
    locate_rows(rows, first + row + prefetch_distance, rows.n_rows, upcoming);
    Floats sums[group_rows];
    for (Floats& sum : sums) sum = 0;
    for (Index j = 0; j < rows.pitch; j += lanes) {
      Floats factors[group_rows];
      for (Floats& factor : factors) factor = Floats::load_unaligned(coefficients + j);
      for (Index i = 0; j < rows.n_paired && i < j + lanes; ++i) {
        const Floats entries = Floats::load_unaligned(matrix + i * rows.n_paired + j);
        for (int r = 0; r < group_rows; ++r) factors[r] = xsimd::fma(Floats(x[r][i]), entries, factors[r]);
      }
      for (int r = 0; r < group_rows; ++r) {
        prefetch(upcoming[r] + j, 0);
        sums[r] = xsimd::fma(Floats::load_unaligned(x[r] + j), factors[r], sums[r]);
      }
    }
    for (int r = 0; r < group_rows; ++r) {
      if (row + r < count) out[row + r] = xsimd::reduce_add(sums[r]);
    }
  }
}

void add_quadratic_gradient(const QuadraticRows& rows, Index first, Index count, const double* slopes,
                            float* gradient) {
  const Index pitch = rows.pitch, n_paired = rows.n_paired;
  for (Index row = 0; row < count; row += group_rows) {
    const float *x[group_rows], *upcoming[group_rows];
    locate_rows(rows, first + row, first + count, x);
    locate_rows(rows, first + row + count, rows.n_rows, upcoming);
    Floats row_slopes[group_rows];
    for (int r = 0; r < group_rows; ++r) row_slopes[r] = row + r < count ? static_cast<float>(slopes[row + r]) : 0.0f;
    for (Index j = 0; j < pitch; j += lanes) {
      Floats scaled[group_rows], sum = Floats::load_unaligned(gradient + j);
      for (int r = 0; r < group_rows; ++r) sum += scaled[r] = Floats::load_unaligned(x[r] + j) * row_slopes[r];
      sum.store_unaligned(gradient + j);
      for (const float* next : upcoming) prefetch(next + j, 0);
      for (Index i = 0; j < n_paired && i < j + lanes; ++i) {
        float* const entries = gradient + pitch + i * n_paired + j;
        sum = Floats::load_unaligned(entries);
        for (int r = 0; r < group_rows; ++r) sum = xsimd::fma(Floats(x[r][i]), scaled[r], sum);
        sum.store_unaligned(entries);
      }
    }
  }
}

}  // namespace

const LogisticKernels logistic_kernels{compute_cross_entropy, compute_quadratic_logits, add_quadratic_gradient};

}  // namespace steelyard::STEELYARD_ISA
