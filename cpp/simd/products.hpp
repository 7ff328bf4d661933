// Products of tabulated functions of binned columns, and score statistics for extending them by one factor.
//
// A term's values are computed with rows in the vector lanes. Its sums by bin are computed with a group of terms in the
// lanes, so that a row's accumulation is one vector add.
#pragma once

#include <cstdint>

#include "simd/columns.hpp"

namespace steelyard {

inline constexpr Index group_terms = 16;
inline constexpr Index n_codes = 256;
inline constexpr Index product_tile_rows = 256;

// The candidate factors of one column. The last 2 * n_steps are [k <= code <= n_steps] and then [code < k], each for
// k = 1 ... n_steps.
struct ColumnFunctions {
  const float* tables;         // (n_functions, n_codes)
  const float* penalties;      // (n_functions)
  const std::int32_t* ranges;  // (n_ranges, 2): the first and the end index of each range of functions
  Index n_functions, n_steps, n_bins, n_ranges;
};

// With g the gradient of a candidate, s its squared norm, and r that norm after the projections,
// chi-square = g^2 / (r + relative * s + absolute).
struct ScoreRidge {
  float relative, absolute;
};

// A tile is `product_tile_rows` floats, aligned to 64 bytes.
struct ProductKernels {
  // out[row] = table[codes[row]].
  void (*look_up)(const float* table, const std::uint8_t* codes, Index n_rows, float* out);
  // Writes the product of the tiles with the given indices. The list ends after `degree` indices or at a negative one.
  void (*multiply_tiles)(const float* tiles, const std::int32_t* indices, Index degree, float* out);
  // out += scale * values, on a tile.
  void (*add_scaled)(const float* values, float scale, float* out);
  // out[row][term] = weights[row] * values[term][row]^power, for `group_terms` tiles. `power` is 1 or 2.
  void (*transpose_group)(const float* values, const float* weights, int power, float* out);
  // sums[codes[row]][term] += values[row][term].
  void (*accumulate_bins)(const float* values, const std::uint8_t* codes, Index n_rows, float* sums);
  // Scores each of a group's terms times each function, from the term's (n_codes, group_terms) sums of gradient * value
  // and of curvature * value^2. The functions projected[k][term], k < n_projected, are projected out first; -1 pads the
  // list, and n_functions is the constant. For each range, writes the function with the largest chi-square minus
  // penalty to best[range * pitch + term], and its chi-square likewise to `chi_squares`; both are -1 if the range is
  // empty. `scratch` is aligned, and holds (n_codes + (3 + n_projected) * (n_functions + 1)) * group_terms numbers.
  void (*score_functions)(const ColumnFunctions& functions, const float* first, const float* second,
                          const std::int32_t* projected, Index n_projected, ScoreRidge ridge, float* scratch,
                          Index pitch, std::int32_t* best, float* chi_squares);
};

STEELYARD_DECLARE_KERNELS(ProductKernels, product_kernels)

}  // namespace steelyard
