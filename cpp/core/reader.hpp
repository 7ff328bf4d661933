// A column's values as doubles, one at a time or in blocks.
#pragma once

#include "core/columns.hpp"

namespace steelyard {

inline double read_value(const Column& column, Index row) {
  const char* address = column.data + row * column.stride;
  return column.is_double ? *reinterpret_cast<const double*>(address) : *reinterpret_cast<const float*>(address);
}

inline bool is_dense(const Column& column) { return column.is_double && column.stride == sizeof(double); }

// Rows [first, first + n_rows) of a column: in place if they are contiguous doubles, or else copied to `buffer`.
inline const double* read_doubles(const Column& column, Index first, Index n_rows, double* buffer) {
  if (is_dense(column)) return reinterpret_cast<const double*>(column.data) + first;
  column_kernels().load_doubles(&column, 1, first, n_rows, buffer, 0);
  return buffer;
}

}  // namespace steelyard
