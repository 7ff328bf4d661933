#include "simd/products.hpp"

#include <xsimd/xsimd.hpp>

namespace steelyard::STEELYARD_ISA {
namespace {

using Floats = xsimd::batch<float>;
constexpr Index lanes = Floats::size, tile_rows = product_tile_rows;
static_assert(group_terms % lanes == 0);

XSIMD_INLINE Floats load(const float* values) { return Floats::load_aligned(values); }

void look_up(const float* __restrict table, const std::uint8_t* __restrict codes, Index n_rows, float* __restrict out) {
#pragma GCC unroll 8
  for (Index row = 0; row < n_rows; ++row) out[row] = table[codes[row]];
}

void multiply_tiles(const float* tiles, const std::int32_t* indices, Index degree, float* out) {
  constexpr int n_vectors = 8;
  for (Index row = 0; row < tile_rows; row += n_vectors * lanes) {
    Floats products[n_vectors];
    for (Floats& product : products) product = 1;
    for (Index i = 0; i < degree && indices[i] >= 0; ++i) {
      const float* const factor = tiles + indices[i] * tile_rows + row;
      for (int v = 0; v < n_vectors; ++v) products[v] *= load(factor + v * lanes);
    }
    for (int v = 0; v < n_vectors; ++v) products[v].store_aligned(out + row + v * lanes);
  }
}

void add_scaled(const float* values, float scale, float* out) {
  for (Index row = 0; row < tile_rows; row += lanes) {
    xsimd::fma(load(values + row), Floats(scale), load(out + row)).store_aligned(out + row);
  }
}

void transpose_group(const float* values, const float* weights, int power, float* out) {
  for (Index row = 0; row < tile_rows; row += lanes) {
    for (Index term = 0; term < group_terms; term += lanes) {
      Floats square[lanes];
      for (Index i = 0; i < lanes; ++i) {
        const Floats value = load(values + (term + i) * tile_rows + row);
        square[i] = load(weights + row) * (power == 1 ? value : value * value);
      }
      xsimd::transpose(square, square + lanes);
      for (Index i = 0; i < lanes; ++i) square[i].store_aligned(out + (row + i) * group_terms + term);
    }
  }
}

void accumulate_bins(const float* values, const std::uint8_t* codes, Index n_rows, float* sums) {
#pragma GCC unroll 4
  for (Index row = 0; row < n_rows; ++row, values += group_terms) {
    float* const bin = sums + codes[row] * group_terms;
    for (Index term = 0; term < group_terms; term += lanes) {
      (load(bin + term) + load(values + term)).store_aligned(bin + term);
    }
  }
}

// out[f] = sum over bins of by_bin[bin] * (function f)^power, where function n_functions is the constant. The step
// functions, which are the majority, are cumulative sums.
template <int power>
void multiply_tables(const ColumnFunctions& functions, const float* by_bin, Floats* out) {
  constexpr int block_functions = 8;
  const Index n_steps = functions.n_steps, n_others = functions.n_functions - 2 * n_steps;
  for (Index first = 0; first < n_others; first += block_functions) {
    Floats sums[block_functions];
    const float* tables[block_functions];
    for (int i = 0; i < block_functions; ++i) {
      sums[i] = 0;
      tables[i] = functions.tables + (first + i < n_others ? first + i : first) * n_codes;
    }
    for (Index bin = 0; bin < functions.n_bins; ++bin) {
      const Floats weight = load(by_bin + bin * group_terms);
#pragma GCC unroll 8
      for (int i = 0; i < block_functions; ++i) {
        const Floats value(tables[i][bin]);
        sums[i] = xsimd::fma(power == 1 ? value : value * value, weight, sums[i]);
      }
    }
#pragma GCC unroll 8
    for (int i = 0; i < block_functions; ++i) {
      if (first + i < n_others) out[first + i] = sums[i];
    }
  }
  Floats above(0), below(0);
  for (Index k = 0; k < n_steps; ++k) {
    out[n_others + n_steps - 1 - k] = above += load(by_bin + (n_steps - k) * group_terms);
    out[n_others + n_steps + k] = below += load(by_bin + k * group_terms);
  }
  for (Index bin = n_steps; bin < functions.n_bins; ++bin) below += load(by_bin + bin * group_terms);
  out[functions.n_functions] = below;
}

// Returns, in each lane, that lane of by_function[indices[lane]], or 0 where the index is negative.
Floats select_by_lane(const Floats* by_function, const std::int32_t* indices) {
  const float* const values = reinterpret_cast<const float*>(by_function);
  float selected[lanes];
  for (Index i = 0; i < lanes; ++i) selected[i] = indices[i] < 0 ? 0 : values[indices[i] * lanes + i];
  return Floats::load_unaligned(selected);
}

// Does the work of `score_functions` for one vector of terms. The projections are steps of a Cholesky factorization.
void score_lanes(const ColumnFunctions& functions, const float* first, const float* second,
                 const std::int32_t* projected, Index n_projected, ScoreRidge ridge, float* scratch, Index pitch,
                 std::int32_t* best, float* chi_squares) {
  const Index constant = functions.n_functions, length = constant + 1;
  float* const weighted_pivot = scratch;
  Floats* const gradient = reinterpret_cast<Floats*>(scratch + n_codes * group_terms);
  Floats *const norm = gradient + length, *const residual_norm = norm + length;
  Floats* const cholesky = residual_norm + length;
  multiply_tables<1>(functions, first, gradient);
  multiply_tables<2>(functions, second, norm);
  for (Index f = 0; f < length; ++f) residual_norm[f] = norm[f];

  for (Index k = 0; k < n_projected; ++k) {
    const std::int32_t* const pivots = projected + k * group_terms;
    for (Index bin = 0; bin < functions.n_bins; ++bin) Floats(0).store_aligned(weighted_pivot + bin * group_terms);
    Index n_pivots = 0;
    for (Index lane = 0; lane < lanes; ++lane) {
      if (pivots[lane] < 0) continue;
      ++n_pivots;
      for (Index bin = 0; bin < functions.n_bins; ++bin) {
        const float value = pivots[lane] == constant ? 1 : functions.tables[pivots[lane] * n_codes + bin];
        weighted_pivot[bin * group_terms + lane] = value * second[bin * group_terms + lane];
      }
    }
    if (n_pivots == 0) break;
    Floats* const overlap = cholesky + k * length;
    multiply_tables<1>(functions, weighted_pivot, overlap);
    for (const Floats* earlier = cholesky; earlier < overlap; earlier += length) {
      const Floats coefficient = select_by_lane(earlier, pivots);
      for (Index f = 0; f < length; ++f) overlap[f] = xsimd::fnma(coefficient, earlier[f], overlap[f]);
    }
    // A function's ridge exceeds the rounding error of its norm, so that dependent pivots are harmless.
    const auto is_constant = Floats::load_unaligned(pivots) == static_cast<float>(constant);
    const Floats pivot_ridge = xsimd::select(is_constant, Floats(1e-9f), 1.0f + 1e-4f * select_by_lane(norm, pivots));
    const Floats scale = 1.0f / xsimd::sqrt(select_by_lane(overlap, pivots) + pivot_ridge);
    const Floats pivot_score = select_by_lane(gradient, pivots) * scale;
    for (Index f = 0; f < length; ++f) {
      overlap[f] *= scale;
      gradient[f] = xsimd::fnma(pivot_score, overlap[f], gradient[f]);
      residual_norm[f] = xsimd::fnma(overlap[f], overlap[f], residual_norm[f]);
    }
  }

  for (Index range = 0; range < functions.n_ranges; ++range) {
    Floats best_gain(-3e38f), best_function(-1), best_chi_square(-1);
    for (Index f = functions.ranges[2 * range]; f < functions.ranges[2 * range + 1]; ++f) {
      const Floats variance = xsimd::max(residual_norm[f], Floats(0)) + ridge.relative * norm[f] + ridge.absolute;
      const Floats chi_square = gradient[f] * gradient[f] / variance, gain = chi_square - functions.penalties[f];
      const auto is_better = gain > best_gain;
      best_gain = xsimd::select(is_better, gain, best_gain);
      best_function = xsimd::select(is_better, Floats(static_cast<float>(f)), best_function);
      best_chi_square = xsimd::select(is_better, chi_square, best_chi_square);
    }
    xsimd::to_int(best_function).store_unaligned(best + range * pitch);
    best_chi_square.store_unaligned(chi_squares + range * pitch);
  }
}

void score_functions(const ColumnFunctions& functions, const float* first, const float* second,
                     const std::int32_t* projected, Index n_projected, ScoreRidge ridge, float* scratch, Index pitch,
                     std::int32_t* best, float* chi_squares) {
  for (Index term = 0; term < group_terms; term += lanes) {
    score_lanes(functions, first + term, second + term, projected + term, n_projected, ridge, scratch, pitch,
                best + term, chi_squares + term);
  }
}

}  // namespace

const ProductKernels product_kernels{look_up,         multiply_tiles,  add_scaled,
                                     transpose_group, accumulate_bins, score_functions};

}  // namespace steelyard::STEELYARD_ISA
