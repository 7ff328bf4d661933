// Exact distances between two weighted samples, column by column, without sorting them.
#pragma once

#include <vector>

#include "core/closure_bootstrap.hpp"

namespace steelyard {

// The distances between the source, under one weight vector, and the target. KS orders NaN above all other values. The
// other fields use the finite values, and are NaN if those have no positive weight.
struct Distances {
  double ks, ks_p_value, wasserstein, source_mean, source_variance, target_mean, target_variance;
};

// One non-empty bucket under the first weight vector: the extremes of its values, and each sample's sums.
struct BucketSummary {
  double low, high, source, source_magnitude, source_square, target, target_square;
};

struct ColumnComparison {
  std::vector<Distances> distances;  // by weight vector
  std::vector<BucketSummary> profile;
};

struct ComparisonOptions {
  Multipliers multipliers;
  const double* design_effects;  // (columns, weightings): the variance inflation of each KS distance
  bool detailed;                 // whether to compute the Wasserstein distance and the profile
  int n_threads;
};

// `source_weights` has up to max_weight_vectors columns and `target_weights` one. Each has a positive sum.
std::vector<ColumnComparison> compare_columns(const Columns& source, const Columns& source_weights,
                                              const Columns& target, const Columns& target_weights,
                                              const ComparisonOptions& options);

}  // namespace steelyard
