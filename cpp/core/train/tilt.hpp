// The pass over rows of entropy balancing.
#pragma once

#include <span>
#include <vector>

#include "core/columns.hpp"
#include "simd/train/tilt.hpp"

namespace steelyard {

struct TiltedRows {
  Columns columns;  // one for each term
  std::vector<TiltTerm> terms;
  Column ratio;
  Column weight;
  double unit;  // multiplies every weight
  double cap;
};

struct TiltDerivatives {
  TiltSums sums;
  std::vector<double> gradient;
  std::vector<double> hessian;  // both triangles
};

// Returns the loss of TiltKernels::apply_tilt at tilt = terms . coefficients, and its derivatives in the coefficients.
// Unless `ratios` is null, it receives each row's tilted ratio, and the derivatives are left at zero. With `diagonal`,
// the rest of the Hessian is left at zero, and the time is linear in the number of terms.
TiltDerivatives compute_tilt_derivatives(const TiltedRows& rows, std::span<const double> coefficients, double* ratios,
                                         bool diagonal, int n_threads);

}  // namespace steelyard
