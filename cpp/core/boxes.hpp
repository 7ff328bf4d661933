// The search for the range of one binned variable, or the box in two, where two weighted samples differ most.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "simd/columns.hpp"

namespace steelyard {

// Sums of weights and of their squares over a subset of rows. Each sample's weights sum to 1 over all its rows.
struct BoxSums {
  double source, source_squares, target, target_squares;
};

// Statistics of the complete samples, against which a box is scored.
struct WeightStatistics {
  double source_squares, target_squares;        // over all rows
  double source_max_weight, target_max_weight;  // the largest |weight|
};

// Returns the z-score of the target's weight fraction in a box minus the source's.
//
// A sample whose count fluctuates downward also underestimates its variance. So if the sample with the smaller fraction
// has the larger row weights, the variance is increased by the contribution of the missing rows. With d = target -
// source and typical row weights m,
//
//   v = source_squares + target_squares + max(0, d (m_source - m_target)),
//
// which is the score test of two Poisson rates. A box with the pooled fraction p also changes the totals, so
//
//   variance = (1 - p)^2 v + p^2 (the squares outside the box).
double compute_box_z_score(const BoxSums& box, const WeightStatistics& samples);

// Returns (z^2 - penalty) sqrt(ratio of the fractions), which favors a large ratio over a broad, small difference.
double score_box(const BoxSums& box, const WeightStatistics& samples, double penalty);

// One variable as bin indices. Ranges span its first `n_ordered` bins, and each other bin is a range by itself.
struct BinnedColumn {
  const std::uint16_t* codes;
  Index n_bins, n_ordered;
};

struct BoxSearch {
  std::span<const Index> rows;  // the rows to include; indices below `n_source` belong to the source
  Index n_source;
  const double* weight;
  WeightStatistics samples;
  double penalty;    // subtracted from z^2, as a multiple-testing correction
  Index resolution;  // ranges grow and move in steps of width / resolution
};

// Bins [first, stop) of each variable. A score of 0 means that no box exceeds the penalty.
struct Box {
  double score, first, stop, other_first, other_stop;
};

// Returns the box with the highest score among those that hold at most half of the pooled weight. `other` may be null.
Box find_best_box(const BinnedColumn& column, const BinnedColumn* other, const BoxSearch& search);

}  // namespace steelyard
