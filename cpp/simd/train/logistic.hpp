// The cross-entropy of rows, and its first two derivatives in their logits; and logits that are quadratic forms.
#pragma once

#include <cstdint>

#include "simd/columns.hpp"

namespace steelyard {

inline constexpr Index quadratic_multiple = 8;

// Rows x of a row-major table, on which logit = x . vector + sum over i <= j < n_paired of matrix[i][j] x_i x_j. The
// coefficients are the vector's `pitch` numbers, then the (n_paired, n_paired) matrix, which is 0 below its diagonal.
// `pitch` and `n_paired` are multiples of `quadratic_multiple`.
struct QuadraticRows {
  const float* table;
  Index pitch, n_paired;
  const std::int32_t* row_indices;
  Index n_rows;
};

struct LogisticKernels {
  // With p = 1 / (1 + e^-logit), writes w (p - y) to `slope` and w p (1 - p) to `curvature`, and returns the sum of w
  // (log(1 + e^logit) - y logit). The outputs may be inputs. p (1 - p) is at least 1e-30, so it is a safe divisor.
  double (*compute_cross_entropy)(const double* logit, const double* y, const double* w, Index n_rows, double* slope,
                                  double* curvature);
  // Writes the logits of rows [first, first + count), and prefetches later rows.
  void (*compute_quadratic_logits)(const QuadraticRows& rows, Index first, Index count, const float* coefficients,
                                   double* out);
  // Adds the gradient of sum slope * logit over those rows, and prefetches as many after them. Entries below the
  // matrix's diagonal are unspecified.
  void (*add_quadratic_gradient)(const QuadraticRows& rows, Index first, Index count, const double* slopes,
                                 float* gradient);
};

STEELYARD_DECLARE_KERNELS(LogisticKernels, logistic_kernels)

}  // namespace steelyard
