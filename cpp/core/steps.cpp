#include "core/steps.hpp"

#include <algorithm>
#include <cmath>
#include <memory>

#include "core/search.hpp"
#include "simd/transforms.hpp"

namespace steelyard {
namespace {

using Inputs = const double* const*;

template <class T>
Step pack_network(const std::vector<DoubleSpan>& weights, const std::vector<DoubleSpan>& biases,
                  const std::vector<Index>& sizes, Activation activation, RunNetwork<T> NetworkKernels::* kernel) {
  const Index n_layers = std::ssize(weights);
  std::vector<T> parameters;
  for (Index layer = 0; layer < n_layers; ++layer) {
    const Index n_outputs = std::ssize(biases[layer]);
    for (Index first = 0, panel = 0; first < n_outputs; first += panel) {
      panel = first + wide_panel <= n_outputs ? wide_panel : narrow_panel;
      for (Index input = -1; input < sizes[layer]; ++input) {
        const double* row = input < 0 ? biases[layer].data() : &weights[layer][input * n_outputs];
        for (Index o = first; o < first + panel; ++o) parameters.push_back(o < n_outputs ? static_cast<T>(row[o]) : 0);
      }
    }
  }
  const Index widest = std::ranges::max(sizes) + narrow_panel;
  const auto run = [=](Inputs in, Index n_rows, double* out, std::byte* scratch) {
    const Layers<T> layers{parameters.data(), sizes.data(), n_layers, widest, activation};
    (network_kernels().*kernel)(layers, in, n_rows, out, slot_pitch, scratch);
  };
  const double nanoseconds = 0.003 * sizeof(T) * static_cast<double>(parameters.size());
  return {sizes[0], 2 * widest * tile_bytes, nanoseconds, run, {}, sizes.back()};
}

}  // namespace

Step make_scale_step(double shift, double scale) {
  require(std::isfinite(shift) && std::isfinite(scale) && scale != 0, "a scaling must be finite and not zero");
  return {1, 0, 0.3, [=](Inputs in, Index n_rows, double* out, std::byte*) {
            transform_kernels().scale_column(in[0], shift, scale, n_rows, out);
          }};
}

Step make_rounding_step(double scale, double tolerance, double limit) {
  return {1, 0, 0.6, [=](Inputs in, Index n_rows, double* out, std::byte*) {
            transform_kernels().round_ties(in[0], scale, tolerance, limit, n_rows, out);
          }};
}

Step make_indicator_step(double value) {
  return {1, 0, 0.1, [=](Inputs in, Index n_rows, double* out, std::byte*) {
            transform_kernels().evaluate_indicator(in[0], value, n_rows, out);
          }};
}

Step make_sum_step(DoubleSpan weights, double offset, double low, double high) {
  require(are_all_finite(weights) && std::isfinite(offset), "the weights and offset of a sum must be finite");
  require(low <= high, "the limits of a sum must be in order");
  return {std::ssize(weights), 0, 0.1 * static_cast<double>(weights.size()),
          [=, stored = std::vector(weights.begin(), weights.end())](Inputs in, Index n_rows, double* out, std::byte*) {
            transform_kernels().sum_columns(in, stored.data(), std::ssize(stored), offset, low, high, n_rows, out);
          }};
}

Step make_grid_step(const std::vector<DoubleSpan>& cuts, DoubleSpan values) {
  // Each axis is a step function, whose value is the bin's contribution to the flat index into `values`.
  struct Axis {
    SortedCuts cuts;
    Aligned<double> position;
    double missing;
  };
  std::vector<Axis> axes;
  std::size_t stride = values.size();
  for (const DoubleSpan axis : cuts) {
    require(stride > 0 && stride % (axis.size() + 2) == 0, "a grid must have one value per cell");
    require(std::ranges::is_sorted(axis) && std::ranges::none_of(axis, [](double cut) { return std::isnan(cut); }),
            "a grid's cuts must be in order");
    stride /= axis.size() + 2;
    std::vector<double> position(axis.size() + 1);
    for (std::size_t bin = 0; bin < position.size(); ++bin) position[bin] = static_cast<double>(bin * stride);
    const SortedCuts sorted(axis);
    axes.push_back({sorted, sorted.reorder_by_path(position), static_cast<double>(position.size() * stride)});
  }
  require(stride == 1, "a grid must have one value per cell");
  return {std::ssize(axes), model_block_rows * sizeof(double), 1 + static_cast<double>(axes.size()),
          [=, stored = std::vector(values.begin(), values.end())](Inputs in, Index n_rows, double* out,
                                                                  std::byte* scratch) {
            double* const axis_offsets = reinterpret_cast<double*>(scratch);
            std::fill_n(out, n_rows, 0.0);
            for (const Axis& axis : axes) {
              const CurveTables tables{axis.cuts.search(), nullptr, axis.position.data(), nullptr, &axis.missing, 0, 0};
              transform_kernels().evaluate_curve(tables, *in++, n_rows, axis_offsets);
              for (Index i = 0; i < n_rows; ++i) out[i] += axis_offsets[i];
            }
            for (Index i = 0; i < n_rows; ++i) out[i] = stored[static_cast<Index>(out[i])];
          }};
}

Step make_lookup_step(std::span<const float> values, Index n_outputs) {
  require(n_outputs > 0 && !values.empty() && values.size() % n_outputs == 0,
          "a lookup's size must be a positive multiple of n_outputs");
  const auto stored = std::make_shared<const std::vector<float>>(values.begin(), values.end());
  const auto last = static_cast<double>(std::ssize(values) / n_outputs - 1);
  const auto run = [=](Inputs in, Index n_rows, double* out, std::byte*) {
    for (Index i = 0; i < n_rows; ++i) {
      const double row = in[0][i] > 0 ? std::min(in[0][i], last) : 0;  // NaN, too, stays inside the table
      const float* const table_row = stored->data() + static_cast<Index>(row) * n_outputs;
      for (Index k = 0; k < n_outputs; ++k) out[k * slot_pitch + i] = table_row[k];
    }
  };
  return {1, 0, 0.5 * static_cast<double>(n_outputs), run, {}, n_outputs};
}

Step make_quadratic_step(DoubleSpan matrix, DoubleSpan linear) {
  const Index n = std::ssize(linear);
  require(std::ssize(matrix) == n * n, "a quadratic form must have a square matrix, with a row per linear term");
  require(are_all_finite(matrix) && are_all_finite(linear), "a quadratic form must be finite");
  std::vector<double> terms;
  for (Index i = 0; i < n; ++i) {
    terms.insert(terms.end(), {linear[i], matrix[i * n + i]});
    for (Index j = i + 1; j < n; ++j) terms.push_back(matrix[i * n + j] + matrix[j * n + i]);
  }
  return {n, 0, 0.03 * static_cast<double>(terms.size()), [=](Inputs in, Index n_rows, double* out, std::byte*) {
            network_kernels().evaluate_quadratic(terms.data(), in, n, n_rows, out);
          }};
}

Step make_network_step(const std::vector<DoubleSpan>& weights, const std::vector<DoubleSpan>& biases,
                       Activation activation, bool in_float32) {
  require(!weights.empty() && weights.size() == biases.size(), "a network must have weights and biases for each layer");
  std::vector<Index> sizes;
  for (std::size_t layer = 0; layer < weights.size(); ++layer) {
    require(!weights[layer].empty() && !biases[layer].empty(), "a network's layers must not be empty");
    sizes.push_back(std::ssize(layer == 0 ? weights[0] : biases[layer - 1]) / (layer == 0 ? std::ssize(biases[0]) : 1));
    require(std::ssize(weights[layer]) == sizes.back() * std::ssize(biases[layer]),
            "a network's layer shapes must match");
    require(are_all_finite(weights[layer]) && are_all_finite(biases[layer]), "a network must be finite");
  }
  sizes.push_back(std::ssize(biases.back()));
  return in_float32 ? pack_network<float>(weights, biases, sizes, activation, &NetworkKernels::run_floats)
                    : pack_network<double>(weights, biases, sizes, activation, &NetworkKernels::run_doubles);
}

}  // namespace steelyard
