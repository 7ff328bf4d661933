// The p-value of a weighted Kolmogorov-Smirnov distance, by a multiplier bootstrap on binned sums.
#pragma once

#include "core/closure_buckets.hpp"

namespace steelyard {

// Standard normal numbers of shape (n_groups, max_bridge_steps, replicates_per_group).
struct Multipliers {
  const float* values;
  Index n_groups;
};

// Returns P(KS >= `distance`) for two samples of one distribution, with the weights of weight vector `k`.
double compute_ks_p_value(const Buckets& buckets, Index k, double distance, const Multipliers& multipliers);

}  // namespace steelyard
