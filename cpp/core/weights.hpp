// Passes over one column of weights. See WeightKernels for what each computes.
#pragma once

#include <span>
#include <vector>

#include "simd/weights.hpp"

namespace steelyard {

WeightSums summarize_weights(const Column& weights, Index n_rows, double scale, double limit, int n_threads);

// `out` is contiguous and has the type of the weights.
ClippedTotals clip_weights(const Column& weights, Index n_rows, double cap, void* out, int n_threads);

// Returns the selected weights in row order, as one vector per block.
std::vector<std::vector<double>> select_above(const Column& weights, Index n_rows, double threshold, int n_threads);

struct CapSearch {
  double cap;       // 0 if there is none
  double best_ess;  // if there is none, the maximum effective size over all caps
};

// Finds the highest cap >= `threshold` that gives an effective size of `min_ess`. `tail` is the result of
// `select_above` for that threshold, sorted by magnitude.
CapSearch find_highest_cap(const Column& weights, Index n_rows, double threshold, std::span<const double> tail,
                           double min_ess, int n_threads);

}  // namespace steelyard
