// The inner loops of a fit's standard errors. Each works on columns of a panel, which simd/gram.hpp describes.
#pragma once

#include "simd/gram.hpp"

namespace steelyard {

// Sums of (t / size)^2 and (t / size)^4 over some terms t. Dividing by `size` prevents overflow and underflow.
struct PowerSums {
  double size, squares, fourths;
};

struct StandardErrorKernels {
  // Multiplies columns by sqrt|w|, and writes 1 - sign(w) times the sum of squares of the first `n_squared` to
  // `row_dof`. A row of weight zero becomes zero throughout, whatever it held.
  void (*apply_weights)(double* columns, Index n_columns, Index n_squared, const double* weights, Index n_rows,
                        double* row_dof);
  // For each column, the sums of the terms column * factor. The fourth powers of the columns must not overflow.
  void (*sum_powers)(const double* columns, Index n_columns, const double* factor, Index n_rows, PowerSums* out);
};

STEELYARD_DECLARE_KERNELS(StandardErrorKernels, standard_error_kernels)

}  // namespace steelyard
