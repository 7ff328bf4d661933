// The terms of an exponential tilt, and the tilted weights of rows.
#pragma once

#include "simd/columns.hpp"

namespace steelyard {

// A function of one column x. An indicator is x == center, or x not finite where `center` is NaN.
// Any other term is (x - center) / scale, clipped to [low, high], and 0 where x is not finite.
struct TiltTerm {
  bool is_indicator;
  double center;
  double scale;
  double low;
  double high;
};

struct TiltSums {
  double loss;
  double squares;  // of the tilted weights
};

struct TermMoments {
  double gradient;
  double curvature;
};

struct TiltKernels {
  // Replaces a column's values by the term's.
  void (*evaluate_term)(TiltTerm term, Index n_rows, double* values);
  // With u = ratio e^tilt, replaces `ratio` by r = min(u, cap). The loss is the sum of w r (1 + log(u / r)), where
  // w = weight * unit. Its slope in a row's tilt is w r. Replaces `weight` by its curvature, which is tiny but not 0
  // above the cap, and `tilt` by slope / curvature.
  TiltSums (*apply_tilt)(double* tilt, double* ratio, double* weight, double unit, double cap, Index n_rows);
  // From the outputs of `tilt`, the first and second derivative of the loss in one term's coefficient.
  TermMoments (*sum_moments)(const double* values, const double* tilt, const double* weight, Index n_rows);
};

STEELYARD_DECLARE_KERNELS(TiltKernels, tilt_kernels)

}  // namespace steelyard
