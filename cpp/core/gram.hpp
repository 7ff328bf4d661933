// Weighted inner products of a table's columns, summed over its rows.
#pragma once

#include <vector>

#include "core/columns.hpp"
#include "core/panels.hpp"
#include "simd/double_double.hpp"

namespace steelyard {

// Returns a column of ones, of any length.
Column make_ones_column();

// Returns the size of GramKernels' sums for m columns.
inline Index get_sums_size(Index m) { return (m + 1) * m; }

// Returns GramKernels' sums of the columns minus `shift`, which may be null, for one weight column after another.
std::vector<double> compute_gram_sums(ColumnSpan columns, const double* shift, ColumnSpan weights, RowRange rows,
                                      int n_threads);

// Returns sum |w| (a . coefficients)^2 / sum |w| a_last^2, where a is a row minus `shift`.
double compute_relative_residual(ColumnSpan columns, const double* shift, const double* coefficients, Column weights,
                                 Index n_rows, int n_threads);

// Coordinates in which sums neither cancel nor overflow: column c is (x - shift[c]) * scale[c], and a weight is
// w * weight_scale. Scales are powers of two.
struct Frame {
  std::vector<double> shift;
  std::vector<double> scale;
  double weight_scale = 1;
};

// Returns the maximum of sqrt|w| |x - shift| for each column. The frame's column scales are not used.
std::vector<double> compute_max_deviations(ColumnSpan columns, const Frame& frame, Column weights, Index n_rows,
                                           int n_threads);

// Computes the sums of `compute_gram_sums` to about 31 digits, with three to four times the arithmetic. Rows of weight
// zero may hold any value.
std::vector<DoubleDouble> compute_double_double_sums(ColumnSpan columns, const Frame& frame, Column weights,
                                                     bool drop_signs, RowRange rows, int n_threads);

// Writes X'WX, both triangles, to `out`.
void compute_gram(const Columns& table, Column weights, int n_threads, double* out);

}  // namespace steelyard
