// The inner loops of comparing two weighted samples of one variable.
#pragma once

#include <cstdint>

#include "simd/columns.hpp"

namespace steelyard {

inline constexpr int max_weight_vectors = 3;
// Blocks of rows are padded to a multiple of the widest vector.
inline constexpr Index closure_block = 512;

// A value's key is the bit pattern of float((x - center) * scale), reordered so that keys sort like values. The top
// bits of a key pick a cell, and the rest one of that cell's buckets.
inline constexpr int cell_shift = 20;
inline constexpr int n_key_cells = 1 << (32 - cell_shift);
inline constexpr int first_finite_cell = 0x008;  // lower cells hold -inf
inline constexpr int infinite_cell = 0xFF8;      // the last cell holds NaN

struct KeyCell {
  std::uint16_t first_bucket;
  std::uint16_t n_buckets;
};

// For each bucket, a sample's table holds one Extent, then one Sums per weight vector.
struct Extent {
  double low, high, count, unused;
};
struct Sums {
  double weight, magnitude, square, moment;  // of w, |w|, w^2 and w * (x - center)
};
union Slot {
  Extent extent;
  Sums sums;
};

// A Gaussian bridge: at step k, the sum of step_std[j] * multiplier[j] over j <= k, minus cdf[k] times the total.
struct Bridge {
  const float* step_std;
  const float* cdf;
  const float* correction;  // a continuity correction, added to |bridge| at each step
  Index n_steps;
};
inline constexpr Index replicates_per_group = 64;
inline constexpr Index max_bridge_steps = 64;

struct ClosureKernels {
  // offset = x - center, or 0 where x is not finite.
  void (*make_keys)(const double* x, Index n_rows, double center, double scale, std::uint32_t* key, double* offset);
  void (*find_buckets)(const std::uint32_t* key, Index n_rows, const KeyCell* cells, std::uint16_t* bucket);
  // Indexed by the number of weight vectors minus 1. Vector k is at weights[k * closure_block]; w * offset^2 adds to
  // second[k].
  void (*fill[max_weight_vectors])(const std::uint16_t* bucket, const double* x, const double* offset,
                                   const double* weights, Index n_rows, Slot* table, double* second);
  // Writes the maximum of |bridge| for each replicate. Multipliers have shape (groups, max_bridge_steps,
  // replicates_per_group).
  void (*compute_bridge_maxima)(const Bridge& bridge, const float* multipliers, Index n_groups, float* maxima);
  int (*count_at_least)(const float* values, Index n_values, float level);
};

STEELYARD_DECLARE_KERNELS(ClosureKernels, closure_kernels)

}  // namespace steelyard
