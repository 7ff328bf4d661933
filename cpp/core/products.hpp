// Passes over rows for terms that are products of tabulated functions of binned columns.
#pragma once

#include <span>
#include <vector>

#include "simd/products.hpp"

namespace steelyard {

// Column c's bin of each row starts at codes[c * pitch].
struct BinnedRows {
  const std::uint8_t* codes;
  Index n_columns;
  Index n_rows;
  Index pitch;
};

// Factor f is tables[f][code] on column columns[f]. Term t is the product of factors[t][...], which -1 pads.
struct ProductTerms {
  std::vector<std::int32_t> columns;
  std::vector<float> tables;
  std::vector<std::int32_t> factors;
  Index n_terms, degree;
};

// out[term * pitch + row] = scale[row] * the term's value.
void compute_term_values(const ProductTerms& terms, BinnedRows rows, const float* scale, float* out, Index pitch);

// out[row] = the sum over terms of coefficient * value.
void combine_terms(const ProductTerms& terms, BinnedRows rows, const float* coefficients, float* out, int n_threads);

// A column whose functions may extend the terms.
struct ScannedColumn {
  Index column;
  ColumnFunctions functions;
  std::vector<std::vector<std::int32_t>> projected;  // for each term, the functions to project out
};

// Calls `ProductKernels::score_functions` for every column and term. `curvature` may cover only the leading rows.
// Each output has shape (columns, ranges, terms rounded up to a multiple of group_terms).
void score_extensions(const ProductTerms& terms, BinnedRows rows, std::span<const ScannedColumn> columns,
                      std::span<const float> gradient, std::span<const float> curvature, ScoreRidge ridge,
                      std::int32_t* best, float* chi_squares, int n_threads);

}  // namespace steelyard
