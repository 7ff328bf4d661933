// Sums over a block of weights, and caps on their magnitude.
#pragma once

#include "simd/columns.hpp"

namespace steelyard {

struct WeightSums {
  double sum;
  double squares;
  double negative_sum;
  double min;
  double max;
  double n_negative;
  double n_zero;
};

struct ClippedTotals {
  double n_rows;
  double weight;  // not finite if a weight is not
};

struct WeightKernels {
  // Adds to `sums`. Weights with |w| > `limit` are treated as 0, and each is multiplied by `scale` before squaring.
  void (*summarize_weights)(const double* weights, Index n_rows, double scale, double limit, WeightSums& sums);
  // Writes the weights, limited to [-cap, cap], and adds the clipped count and weight to `removed`.
  void (*clip_weights)(const double* weights, Index n_rows, double cap, double* out, ClippedTotals& removed);
  // Copies the weights with |w| > `threshold` to `out`, which has capacity `n_rows`, and returns their count.
  Index (*select_above)(const double* weights, Index n_rows, double threshold, double* out);
};

STEELYARD_DECLARE_KERNELS(WeightKernels, weight_kernels)

}  // namespace steelyard
