// The inner loops of least squares: the Gram matrix in double-double, and elimination in either precision.
#pragma once

#include "simd/double_double.hpp"
#include "simd/gram.hpp"

namespace steelyard {

// Rows of a small matrix, whose low halves lie `plane` doubles after the high ones.
struct MatrixRows {
  const double* first;
  Index pitch;
  Index plane;
  Index count;
};

// Elimination reads and writes up to this many doubles past the end of a row.
inline constexpr Index row_padding = 8;

// The double-double sums need this many more doubles of scratch for each column.
inline constexpr Index double_double_scratch_per_column = 7;

struct LeastSquaresKernels {
  // Raises max_deviation[c] to the maximum sqrt|w| |x - shift[c]| of a panel.
  void (*update_max_deviations)(const double* panel, Index n_columns, const double* shift, const double* weights,
                                Index n_rows, double* max_deviation);
  // Replaces a panel by (x - shift) * scale with no rounding: the low halves become n_columns more columns.
  // Scales are powers of two. Rows of weight zero become zero, whatever they hold.
  void (*split_panel)(double* panel, Index n_columns, const double* shift, const double* scale, const double* weights,
                      Index n_rows);
  // GramKernels::accumulate for a split panel. Entry (i, j) has an error of about 1e-31 sqrt(sum |w| a_i^2 sum |w|
  // a_j^2). It is faster if every low half is zero.
  void (*accumulate)(const double* panel, Index n_columns, const double* weights, Index n_rows, double* scratch,
                     DoubleDouble* sums);
  // out -= sum over j of factors[j] * row j.
  void (*eliminate)(double* out, Index length, const double* factors, MatrixRows rows);
  void (*eliminate_double_double)(double* out, Index length, const DoubleDouble* factors, MatrixRows rows);
};

STEELYARD_DECLARE_KERNELS(LeastSquaresKernels, least_squares_kernels)

}  // namespace steelyard
