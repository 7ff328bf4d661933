// Oblivious trees in byte arithmetic: a column becomes a byte per row, comparisons of those bytes give a leaf index,
// and byte shuffles look the leaf up.
#pragma once

#include <cstdint>

#include "simd/model.hpp"

namespace steelyard {

inline constexpr int max_oblivious_depth = 6;

// Bins are stored minus this, for signed comparisons, and leaves plus this, for unsigned sums.
inline constexpr int byte_bias = 128;

struct ObliviousTree {
  std::uint8_t leaves[1 << max_oblivious_depth];
  // Bit `level` of the leaf index is set where bins[offset[level] + row] > last_bin[level].
  std::uint32_t offset[max_oblivious_depth];
  std::int8_t last_bin[max_oblivious_depth];
};

struct ObliviousKernels {
  // Writes the number of cuts <= x, or `nan_bin` for NaN.
  void (*bin_column)(const Search& cuts, int nan_bin, const double* x, Index n_rows, std::int8_t* bins);
  void (*sum_trees)(const ObliviousTree* trees, Index n_trees, int depth, const std::int8_t* bins, Index n_rows,
                    double* out);
};

STEELYARD_DECLARE_KERNELS(ObliviousKernels, oblivious_kernels)

}  // namespace steelyard
