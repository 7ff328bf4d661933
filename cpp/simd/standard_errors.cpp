#include "simd/standard_errors.hpp"

#include <cfloat>

#include "simd/doubles.hpp"

namespace steelyard::STEELYARD_ISA {
namespace {

void apply_weights(double* columns, Index n_columns, Index n_squared, const double* weights, Index n_rows,
                   double* row_dof) {
  for (Index r = 0; r < n_rows; r += width) {
    const Vector w = Vector::load_aligned(weights + r), root = xsimd::sqrt(xsimd::abs(w)), zero(0);
    Vector squares = zero;
    for (Index c = 0; c < n_columns; ++c) {
      double* const at = columns + c * panel_pitch + r;
      const Vector value = xsimd::select(w == zero, zero, root * Vector::load_aligned(at));
      value.store_aligned(at);
      if (c < n_squared) squares = xsimd::fma(value, value, squares);
    }
    xsimd::select(w == zero, zero, 1.0 - xsimd::copysign(squares, w)).store_aligned(row_dof + r);
  }
}

void sum_powers(const double* columns, Index n_columns, const double* factor, Index n_rows, PowerSums* out) {
  Vector maximum(DBL_MIN);
  for (Index r = 0; r < n_rows; r += width) maximum = xsimd::max(maximum, xsimd::abs(Vector::load_aligned(factor + r)));
  const double size = xsimd::reduce_max(maximum), per_size = 1 / size;
  for (Index c = 0; c < n_columns; ++c) {
    Vector squares(0), fourths(0);
    for (Index r = 0; r < n_rows; r += width) {
      const Vector term =
          Vector::load_aligned(factor + r) * per_size * Vector::load_aligned(columns + c * panel_pitch + r);
      const Vector square = term * term;
      squares += square;
      fourths += square * square;
    }
    out[c] = {size, xsimd::reduce_add(squares), xsimd::reduce_add(fourths)};
  }
}

}  // namespace

const StandardErrorKernels standard_error_kernels{apply_weights, sum_powers};

}  // namespace steelyard::STEELYARD_ISA
