// The passes over rows of a logistic regression.
#pragma once

#include <span>
#include <vector>

#include "core/columns.hpp"
#include "simd/train/logistic.hpp"

namespace steelyard {

struct LogisticDerivatives {
  double loss;
  std::vector<double> gradient;
  std::vector<double> hessian;  // both triangles
};

// Returns the summed cross-entropy of logit = offset + design . coefficients, and its derivatives in the coefficients.
// Weights must be non-negative. Unless `slopes` is null, it receives each row's derivative in its logit, w (p - y).
LogisticDerivatives compute_logistic_derivatives(const Columns& design, std::span<const double> coefficients,
                                                 Column offset, Column y, Column weight, float* slopes, int n_threads);

void compute_quadratic_logits(const QuadraticRows& rows, const float* coefficients, double* out, int n_threads);

// Returns the gradient of the summed cross-entropy of offset + quadratic logit, followed by that sum. `offset`, `y`,
// `weight` and `slopes` have an element for each of the row indices, and `slopes` receives w (p - y).
std::vector<double> compute_quadratic_gradient(const QuadraticRows& rows, std::span<const float> coefficients,
                                               Column offset, Column y, Column weight, float* slopes, int n_threads);

}  // namespace steelyard
