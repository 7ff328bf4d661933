// The caller's columns, in any memory order, and the loops that copy a block of their rows into a buffer.
#pragma once

#include <cstddef>

#include "simd/dispatch.hpp"

namespace steelyard {

using Index = std::ptrdiff_t;

// A borrowed column of aligned float32 or float64 values.
struct Column {
  const char* data;
  Index stride;  // in bytes
  bool is_double;
};

// Rows first, first + 1, ... of a table, or the rows that `row_indices` holds at those positions.
struct RowRange {
  const Index* row_indices;
  Index first;
  Index count;
};

struct ColumnKernels {
  // Copies rows [first, first + n_rows) of column c to out[c * pitch ...].
  void (*load_doubles)(const Column* columns, Index n_columns, Index first, Index n_rows, double* out, Index pitch);
  // Copies any row range likewise, and subtracts shift[c]. A null `shift` is zero.
  void (*load_shifted)(const Column* columns, Index n_columns, const double* shift, RowRange rows, double* out,
                       Index pitch);
  void (*narrow_to_floats)(const double* values, Index n_rows, float* out);
};

STEELYARD_DECLARE_KERNELS(ColumnKernels, column_kernels)

}  // namespace steelyard
