// The chi-square statistic of two weighted histograms' shapes. kernels/histograms.py describes the test.
#pragma once

#include <span>

#include "simd/columns.hpp"

namespace steelyard {

// Sums of weights and of their squares by bin, with the missing values last.
struct BinnedSample {
  std::span<const double> sums, squares;
  bool include_variance;  // whether the test includes this sample's sampling variance
};

struct ChiSquare {
  double statistic;
  Index ndf;
  double distance;  // the total variation over the merged bins, minus the bias from sampling noise
};

// Throws std::invalid_argument unless each sample has a positive sum, and a finite, positive sum of squares.
ChiSquare compute_chi_square(const BinnedSample& source, const BinnedSample& target, bool ordered);

}  // namespace steelyard
