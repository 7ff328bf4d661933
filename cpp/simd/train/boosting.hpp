// The passes over rows that grow an oblivious tree: one whose nodes at each level share one split.
//
// A row's gradient and Hessian are rounded to 32-bit integers and packed into one 64-bit word, the gradient in the high
// half. One addition then updates both sums, and a sum does not depend on the order of its rows.
#pragma once

#include <cstdint>

#include "simd/columns.hpp"

namespace steelyard {

using PackedDerivatives = std::int64_t;

inline constexpr int max_tree_depth = 6;
inline constexpr int max_tree_codes = 256;

// The value of one integer step of a packed gradient and of a packed Hessian.
struct DerivativeUnits {
  float gradient, hessian;
};

struct SplitCandidate {
  const std::uint8_t* codes;
  int n_codes;  // every code is below this
};

struct BoostingKernels {
  // Packs the derivatives of weight * cross-entropy in the logit.
  void (*pack_derivatives)(const float* logit, const float* y, const float* weight, Index n_rows, DerivativeUnits units,
                           PackedDerivatives* out);
  // scores[t] is the sum of gradient^2 / (Hessian + ridge) over the children of all 2^level leaves, if the codes up to
  // t go left. It is written for t < n_codes.
  void (*score_splits)(SplitCandidate candidate, const std::uint8_t* leaves, int level,
                       const PackedDerivatives* derivatives, Index n_rows, DerivativeUnits units, float ridge,
                       float* scores);
  // Sets bit `level` of a row's leaf index if its code exceeds `threshold`, and clears it and all higher bits
  // otherwise.
  void (*apply_split)(const std::uint8_t* codes, std::uint8_t threshold, int level, Index n_rows, std::uint8_t* leaves);
  // Writes the sums of all 2^max_tree_depth leaves.
  void (*sum_leaves)(const std::uint8_t* leaves, const PackedDerivatives* derivatives, Index n_rows,
                     PackedDerivatives* sums);
  void (*add_leaf_values)(const std::uint8_t* leaves, const float* values, Index n_rows, float* logit);
};

STEELYARD_DECLARE_KERNELS(BoostingKernels, boosting_kernels)

}  // namespace steelyard
