// Weighted inner products of columns, a panel of rows at a time.
#pragma once

#include "simd/columns.hpp"

namespace steelyard {

// A panel holds up to `panel_rows` rows as doubles, with column c at [c * panel_pitch], aligned to 64 bytes. Each
// column is followed by zeros up to a multiple of the vector width.
inline constexpr Index panel_rows = 256;
inline constexpr Index panel_pitch = panel_rows + 8;  // not a power of two, so columns use different cache sets
// Columns of a panel that the kernels need as scratch.
inline constexpr Index scratch_columns = 6;

// The rows to prefetch while the arithmetic on the current panel runs.
struct PrefetchRows {
  const Column* columns;
  Index n_columns;
  Index first;
  Index count;
};

// Sums over rows for m columns a: an (m + 1, m) row-major array. Entry (i, j), j >= i, is sum w a_i a_j. The last row
// is sum |w| a_j^2, the scale of the rounding error.
struct GramKernels {
  void (*accumulate)(const double* panel, Index n_columns, const double* weights, Index n_rows, double* scratch,
                     double* sums, PrefetchRows upcoming);
  // Column j of `out` is the sum over k of matrix[j * n_in + k] times column k of `in`.
  void (*multiply)(const double* in, Index n_in, const double* matrix, Index n_out, Index n_rows, double* out);
};

STEELYARD_DECLARE_KERNELS(GramKernels, gram_kernels)

}  // namespace steelyard
