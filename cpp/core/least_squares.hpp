// Weighted least squares by the normal equations: in double where that keeps about 11 digits, else in double-double.
#pragma once

#include <vector>

#include "core/gram.hpp"

namespace steelyard {

// Minimize sum w (y - intercept - x . coef)^2 + ridge |coef|^2, for each response and each weight column.
struct LeastSquares {
  Columns features;
  ColumnSpan responses;
  ColumnSpan weights;
  // Disjoint sets of rows. Fit f uses all of them but the f-th. With none there is one fit, to every row.
  std::vector<RowRange> folds;
  bool intercept;
  double ridge;
  bool with_inverse;

  Index n_fits() const { return folds.empty() ? 1 : std::ssize(folds); }
};

// The input of standard errors and minimum-norm solutions. The unknowns are the intercept, if any, then the features.
struct Factorization {
  bool is_stored = false;
  Index rank = 0;
  std::vector<Index> order;    // the independent unknowns, then the others
  std::vector<double> shift;   // the offset subtracted from each unknown's column and each response
  std::vector<double> solved;  // NormalEquations::solve for those shifted columns, row-major
};

// Writes (fits, weights, 1 + features, responses) solutions, the intercept first; dependent features get zero. Returns
// (fits, weights) factorizations, stored only if they are rank-deficient or `with_inverse` is set. Throws
// std::overflow_error if a sum is not finite, and std::domain_error if the weights allow no minimum.
std::vector<Factorization> solve_least_squares(const LeastSquares& problem, int n_threads, double* solutions);

}  // namespace steelyard
