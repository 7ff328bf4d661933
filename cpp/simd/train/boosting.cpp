#include "simd/train/boosting.hpp"

#include <cstring>

#include "simd/doubles.hpp"

namespace steelyard::STEELYARD_ISA {
namespace {

using Floats = xsimd::batch<float>;
constexpr Index lanes = Floats::size;
constexpr Index tile_rows = 512;
constexpr int max_leaves = 1 << max_tree_depth;
// Consecutive rows add to different copies of a small histogram. Otherwise each addition would wait for the last.
constexpr int max_copies = 4, max_copied_size = 1024;

XSIMD_INLINE void pack_vector(const float* logit, const float* y, const float* weight, DerivativeUnits units,
                              PackedDerivatives* out) {
  const Floats z = Floats::load_unaligned(logit), w = Floats::load_unaligned(weight);
  const Floats tail = xsimd::exp(xsimd::max(-xsimd::abs(z), Floats(-30))), larger = 1.0f / (1.0f + tail);
  const Floats smaller = tail * larger, error = xsimd::select(z > 0, larger, smaller) - Floats::load_unaligned(y);
  const auto gradient = xsimd::nearbyint_as_int(w * error * (1 / units.gradient));
  const auto hessian = xsimd::nearbyint_as_int(w * smaller * larger * (1 / units.hessian));
  // The halves are in little-endian order.
  xsimd::bitwise_cast<PackedDerivatives>(xsimd::zip_lo(hessian, gradient)).store_unaligned(out);
  xsimd::bitwise_cast<PackedDerivatives>(xsimd::zip_hi(hessian, gradient)).store_unaligned(out + lanes / 2);
}

void pack_derivatives(const float* logit, const float* y, const float* weight, Index n_rows, DerivativeUnits units,
                      PackedDerivatives* out) {
  Index first = 0;
  for (; first + lanes <= n_rows; first += lanes) {
    pack_vector(logit + first, y + first, weight + first, units, out + first);
  }
  if (first == n_rows) return;
  float padded[3][lanes] = {};
  PackedDerivatives packed[lanes];
  for (Index row = first; row < n_rows; ++row) {
    padded[0][row - first] = logit[row], padded[1][row - first] = y[row], padded[2][row - first] = weight[row];
  }
  pack_vector(padded[0], padded[1], padded[2], units, packed);
  std::memcpy(out + first, packed, (n_rows - first) * sizeof(PackedDerivatives));
}

// The histogram has a row of `n_codes` sums for each leaf.
void fill_histogram(SplitCandidate candidate, const std::uint8_t* leaves, int level,
                    const PackedDerivatives* derivatives, Index n_rows, PackedDerivatives* histogram) {
  const auto n_codes = static_cast<std::uint16_t>(candidate.n_codes);
  const int size = n_codes << level, n_copies = size * max_copies <= max_copied_size ? max_copies : 1;
  std::memset(histogram, 0, n_copies * size * sizeof(PackedDerivatives));
  std::uint16_t copy_offsets[tile_rows], indices[tile_rows];
  for (int i = 0; i < tile_rows; ++i) copy_offsets[i] = (i & (n_copies - 1)) * size;
  for (Index first = 0; first < n_rows; first += tile_rows) {
    const Index count = n_rows - first < tile_rows ? n_rows - first : tile_rows;
    for (Index i = 0; i < count; ++i) {
      indices[i] = copy_offsets[i] + leaves[first + i] * n_codes + candidate.codes[first + i];
    }
#pragma GCC unroll 8
    for (Index i = 0; i < count; ++i) histogram[indices[i]] += derivatives[first + i];
  }
  for (int copy = 1; copy < n_copies; ++copy) {
    for (int i = 0; i < size; ++i) histogram[i] += histogram[copy * size + i];
  }
}

void score_splits(SplitCandidate candidate, const std::uint8_t* leaves, int level, const PackedDerivatives* derivatives,
                  Index n_rows, DerivativeUnits units, float ridge, float* __restrict scores) {
  alignas(64) PackedDerivatives histogram[max_leaves / 2 * max_tree_codes];
  fill_histogram(candidate, leaves, level, derivatives, n_rows, histogram);
  const int n_codes = candidate.n_codes;
  for (int code = 0; code < n_codes; ++code) scores[code] = 0;
  for (int leaf = 0; leaf < 1 << level; ++leaf) {
    PackedDerivatives* const left = histogram + leaf * n_codes;
    PackedDerivatives total = 0;
#pragma GCC unroll 4
    for (int code = 0; code < n_codes; ++code) left[code] = total += left[code];
    const auto score_child = [&](PackedDerivatives sum) {
      const float gradient = static_cast<float>(static_cast<std::int32_t>(sum >> 32)) * units.gradient;
      return gradient * gradient / (static_cast<float>(static_cast<std::int32_t>(sum)) * units.hessian + ridge);
    };
    for (int code = 0; code < n_codes; ++code)
      scores[code] += score_child(left[code]) + score_child(total - left[code]);
  }
}

void apply_split(const std::uint8_t* __restrict codes, std::uint8_t threshold, int level, Index n_rows,
                 std::uint8_t* __restrict leaves) {
  const std::uint8_t bit = 1 << level, lower_bits = bit - 1;
  for (Index row = 0; row < n_rows; ++row)
    leaves[row] = (leaves[row] & lower_bits) | (codes[row] > threshold ? bit : 0);
}

void sum_leaves(const std::uint8_t* leaves, const PackedDerivatives* derivatives, Index n_rows,
                PackedDerivatives* sums) {
  constexpr int n_copies = 4;
  PackedDerivatives copies[n_copies][max_leaves] = {};
  Index row = 0;
  for (; row + n_copies <= n_rows; row += n_copies) {
    for (int copy = 0; copy < n_copies; ++copy) copies[copy][leaves[row + copy]] += derivatives[row + copy];
  }
  for (; row < n_rows; ++row) copies[0][leaves[row]] += derivatives[row];
  for (int leaf = 0; leaf < max_leaves; ++leaf) {
    sums[leaf] = copies[0][leaf] + copies[1][leaf] + copies[2][leaf] + copies[3][leaf];
  }
}

void add_leaf_values(const std::uint8_t* __restrict leaves, const float* __restrict values, Index n_rows,
                     float* __restrict logit) {
#pragma GCC unroll 4
  for (Index row = 0; row < n_rows; ++row) logit[row] += values[leaves[row]];
}

}  // namespace

const BoostingKernels boosting_kernels{pack_derivatives, score_splits, apply_split, sum_leaves, add_leaf_values};

}  // namespace steelyard::STEELYARD_ISA
