// The steps that a model is made of. Each copies its arrays; steelyard.model.nodes defines their semantics.
#pragma once

#include <cstdint>

#include "core/step.hpp"
#include "simd/network.hpp"

namespace steelyard {

using DoubleSpan = std::span<const double>;
using IndexSpan = std::span<const std::int32_t>;

Step make_scale_step(double shift, double scale);
Step make_rounding_step(double scale, double tolerance, double limit);
Step make_indicator_step(double value);
Step make_curve_step(DoubleSpan knots, DoubleSpan values, double missing);
// For a value at fraction t of the interval from knot i to knot i + 1, the outputs are t and the bits of the int64 2 i.
Step make_position_step(DoubleSpan knots);
Step make_sum_step(DoubleSpan weights, double offset, double low, double high);
Step make_grid_step(const std::vector<DoubleSpan>& cuts, DoubleSpan values);
// `values` is a row-major matrix with a column per output, and the input is a row index.
Step make_lookup_step(std::span<const float> values, Index n_outputs);
Step make_quadratic_step(DoubleSpan matrix, DoubleSpan linear);

// weights[i] is a row-major matrix with a column per entry of biases[i].
Step make_network_step(const std::vector<DoubleSpan>& weights, const std::vector<DoubleSpan>& biases,
                       Activation activation, bool in_float32);

struct CurveArrays {
  IndexSpan column, n_knots;
  DoubleSpan knots, values, missing;
};

// `factors` is a row-major matrix with a row per coefficient.
Step make_polynomial_step(IndexSpan factors, DoubleSpan coefficients, const CurveArrays& curves, Index n_inputs);

struct ForestArrays {
  IndexSpan roots, column, left, right, flip_node;
  DoubleSpan threshold, value, flip_at;
  std::span<const bool> missing_left;
  double weight;
  IndexSpan inputs;  // the step's input that each of the forest's columns reads
};

// The weighted sum of forests. Leaves are rounded to 2^-22 or finer if `in_float32`, and else to 2^-40 or finer.
Step make_forest_step(std::span<const ForestArrays> forests, Index n_inputs, bool in_float32);

// `column`, `threshold` and `leaves` are row-major matrices with a row per tree.
Step make_oblivious_step(IndexSpan column, DoubleSpan threshold, std::span<const std::int8_t> leaves, int depth,
                         Index n_inputs);

inline bool are_all_finite(DoubleSpan values) {
  for (const double value : values) {
    if (value - value != 0) return false;
  }
  return true;
}

}  // namespace steelyard
