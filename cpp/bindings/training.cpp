#include <pybind11/stl.h>

#include <algorithm>
#include <optional>

#include "bindings/arrays.hpp"
#include "core/train/logistic.hpp"
#include "core/train/network.hpp"
#include "core/train/tabulate.hpp"
#include "core/train/tilt.hpp"

namespace steelyard {
namespace {

using Float32Array = py::array_t<float, py::array::c_style>;
using Int32Array = py::array_t<std::int32_t, py::array::c_style>;

bool are_all_below(const Int32Array& values, Index end) {
  std::uint32_t largest = 0;  // a negative value wraps to a large one
  for (const std::int32_t value : std::span(values.data(), values.size())) {
    largest = std::max(largest, static_cast<std::uint32_t>(value));
  }
  return values.size() == 0 || largest < end;
}

template <class T>
void tabulate_into(py::handle rows, const std::vector<Step>& steps, const std::vector<Index>& columns,
                   py::array_t<T, py::array::c_style> out, int n_threads) {
  const Columns table = borrow_columns(rows);
  require(out.ndim() == 2 && out.shape(0) == table.n_rows && out.shape(1) >= std::ssize(steps),
          "out must have a row for each row, and a column for each step");
  T* const data = out.mutable_data();
  const Index pitch = out.shape(1);
  const py::gil_scoped_release released;
  tabulate(table, steps, columns, data, pitch, n_threads);
}

py::tuple evaluate_logistic(py::handle design, const Dense<double>& coefficients, py::handle offset, py::handle y,
                            py::handle weight, bool with_slopes, int n_threads) {
  const Columns table = design.is_none() ? Columns{{}, static_cast<Index>(py::len(y))} : borrow_columns(design);
  const Index m = table.n_columns(), n = table.n_rows;
  require(coefficients.size() == m, "each column of the design must have a coefficient");
  const Column per_row[] = {borrow_column(offset, n, "offset"), borrow_column(y, n, "y"),
                            borrow_column(weight, n, "weight")};
  Float32Array slopes(with_slopes ? n : 0);
  float* const data = with_slopes ? slopes.mutable_data() : nullptr;
  LogisticDerivatives result;
  {
    const py::gil_scoped_release released;
    result = compute_logistic_derivatives(table, {coefficients.data(), static_cast<std::size_t>(m)}, per_row[0],
                                          per_row[1], per_row[2], data, n_threads);
  }
  return py::make_tuple(result.loss, Dense<double>(m, result.gradient.data()),
                        Dense<double>({m, m}, result.hessian.data()), slopes);
}

QuadraticRows borrow_quadratic_rows(const Float32Array& table, const Int32Array& row_indices,
                                    const Dense<float>& coefficients, Index n_paired) {
  require(table.ndim() == 2 && table.shape(1) % quadratic_multiple == 0, "table must be padded to quadratic_multiple");
  require(0 <= n_paired && n_paired <= table.shape(1) && n_paired % quadratic_multiple == 0,
          "n_paired must be a multiple of quadratic_multiple, and at most the column count");
  require(coefficients.size() == table.shape(1) + n_paired * n_paired, "coefficients must be a vector and a matrix");
  require(are_all_below(row_indices, table.shape(0)), "a row index is out of range");
  return {table.data(), table.shape(1), n_paired, row_indices.data(), row_indices.size()};
}

Dense<double> evaluate_quadratic(Float32Array table, Int32Array row_indices, const Dense<float>& coefficients,
                                 Index n_paired, int n_threads) {
  const QuadraticRows rows = borrow_quadratic_rows(table, row_indices, coefficients, n_paired);
  Dense<double> logits(rows.n_rows);
  double* const data = logits.mutable_data();
  {
    const py::gil_scoped_release released;
    compute_quadratic_logits(rows, coefficients.data(), data, n_threads);
  }
  return logits;
}

py::tuple differentiate_quadratic(Float32Array table, Int32Array row_indices, const Dense<float>& coefficients,
                                  Index n_paired, py::handle offset, py::handle y, py::handle weight, int n_threads) {
  const QuadraticRows rows = borrow_quadratic_rows(table, row_indices, coefficients, n_paired);
  const Index n = rows.n_rows, size = coefficients.size();
  const Column per_row[] = {borrow_column(offset, n, "offset"), borrow_column(y, n, "y"),
                            borrow_column(weight, n, "weight")};
  Float32Array slopes(n);
  float* const data = slopes.mutable_data();
  std::vector<double> sums;
  {
    const py::gil_scoped_release released;
    sums = compute_quadratic_gradient(rows, {coefficients.data(), static_cast<std::size_t>(size)}, per_row[0],
                                      per_row[1], per_row[2], data, n_threads);
  }
  return py::make_tuple(sums[size], Dense<double>(size, sums.data()), slopes);
}

py::tuple evaluate_tilt(py::handle columns, const std::vector<std::tuple<bool, double, double, double, double>>& terms,
                        const Dense<double>& coefficients, py::handle ratio, py::handle weight, double unit, double cap,
                        bool with_ratios, bool diagonal, int n_threads) {
  const Columns table = borrow_columns(columns);
  const Index m = table.n_columns(), n = table.n_rows;
  require(coefficients.size() == m && std::ssize(terms) == m, "each column must have a term and a coefficient");
  TiltedRows rows{table, {}, borrow_column(ratio, n, "ratio"), borrow_column(weight, n, "weight"), unit, cap};
  for (const auto& [is_indicator, center, scale, low, high] : terms)
    rows.terms.push_back({is_indicator, center, scale, low, high});
  Dense<double> ratios(with_ratios ? n : 0);
  double* const data = with_ratios ? ratios.mutable_data() : nullptr;
  TiltDerivatives result;
  {
    const py::gil_scoped_release released;
    result =
        compute_tilt_derivatives(rows, {coefficients.data(), static_cast<std::size_t>(m)}, data, diagonal, n_threads);
  }
  return py::make_tuple(result.sums.loss, Dense<double>(m, result.gradient.data()),
                        Dense<double>({m, m}, result.hessian.data()), result.sums.squares, ratios);
}

// The validated inputs of a network. It holds references to its arrays.
class Inputs {
 public:
  Inputs(Float32Array dense, Int32Array codes, Index n_codes) : dense_(dense), codes_(codes), n_codes_(n_codes) {
    require(dense.ndim() == 2 && codes.ndim() == 2 && dense.shape(0) == codes.shape(0),
            "dense and codes must be tables with the same rows");
    require(dense.shape(1) > 0 && dense.shape(1) % dense_multiple == 0, "dense must be padded to dense_multiple");
    require(n_codes >= 0 && are_all_below(codes, n_codes), "a code is out of range");
  }

  Float32Array compute_logits(Float32Array parameters, Int32Array row_indices) const {
    const NetworkShape shape = infer_shape(parameters);
    const RowIndices rows = validate_indices(row_indices);
    Float32Array out(row_indices.size());
    float* const data = out.mutable_data();
    {
      const py::gil_scoped_release released;
      compute_network_logits(shape, parameters.data(), {dense_.data(), codes_.data(), nullptr, nullptr, nullptr}, rows,
                             data);
    }
    return out;
  }

  double add_gradient(Float32Array parameters, Int32Array row_indices, Float32Array y,
                      std::optional<Float32Array> weight, std::optional<Float32Array> offset, Float32Array out) const {
    require(out.size() == parameters.size(), "out must have an entry per parameter");
    return add_network_gradient(infer_shape(parameters), parameters.data(), make_labeled_rows(y, weight, offset),
                                validate_indices(row_indices), out.mutable_data());
  }

  double advance_sampler(Float32Array state, Float32Array precision, Int32Array row_indices, Float32Array y,
                         std::optional<Float32Array> weight, std::optional<Float32Array> offset, Index first_step,
                         Index n_steps, Index batch_rows, float rate, float noise, float prior_scale, float floor,
                         std::uint32_t seed, int n_threads) const {
    const NetworkShape shape = infer_shape(precision);
    const Index size = precision.size();
    require(state.size() == 4 * size, "state must hold the parameters, two running means and the phase's mean");
    require(first_step >= 0 && n_steps > 0 && batch_rows > 0 && row_indices.size() > 0,
            "a phase must have rows and steps");
    const NetworkRows rows = make_labeled_rows(y, weight, offset);
    float* const data = state.mutable_data();
    const py::gil_scoped_release released;
    return advance_chain(
        shape, {data, data + size, data + 2 * size}, precision.data(), rows, validate_indices(row_indices),
        {first_step, n_steps, batch_rows, rate, noise, prior_scale, floor, seed}, data + 3 * size, n_threads);
  }

 private:
  RowIndices validate_indices(const Int32Array& row_indices) const {
    require(are_all_below(row_indices, dense_.shape(0)), "a row index is out of range");
    return {row_indices.data(), static_cast<std::size_t>(row_indices.size())};
  }

  NetworkShape infer_shape(const Float32Array& parameters) const {
    require(parameters.ndim() == 2 && parameters.shape(1) == n_units, "parameters must be rows of n_units numbers");
    NetworkShape shape{dense_.shape(1), codes_.shape(1), n_codes_, 1};
    shape.depth += std::max<Index>(0, parameters.shape(0) - count_parameter_rows(shape)) / (n_units + 1);
    require(parameters.shape(0) == count_parameter_rows(shape), "the shape of parameters does not match the inputs");
    return shape;
  }

  NetworkRows make_labeled_rows(const Float32Array& y, const std::optional<Float32Array>& weight,
                                const std::optional<Float32Array>& offset) const {
    const auto per_row = [&](const Float32Array& values) {
      require(values.size() == dense_.shape(0), "y, weight and offset must have an entry per row");
      return values.data();
    };
    return {dense_.data(), codes_.data(), per_row(y), weight ? per_row(*weight) : nullptr,
            offset ? per_row(*offset) : nullptr};
  }

  Float32Array dense_;
  Int32Array codes_;
  Index n_codes_;
};

}  // namespace

void bind_training(py::module_ module) {
  using py::arg;
  module.attr("n_units") = n_units;
  module.attr("dense_multiple") = dense_multiple;
  module.attr("quadratic_multiple") = quadratic_multiple;
  module.def("tabulate_floats", tabulate_into<float>, arg("rows"), arg("steps"), arg("columns"), arg("out").noconvert(),
             arg("n_threads"));
  module.def("tabulate_codes", tabulate_into<std::int32_t>, arg("rows"), arg("steps"), arg("columns"),
             arg("out").noconvert(), arg("n_threads"));
  module.def("evaluate_logistic", evaluate_logistic);
  module.def("evaluate_quadratic", evaluate_quadratic);
  module.def("differentiate_quadratic", differentiate_quadratic);
  module.def("evaluate_tilt", evaluate_tilt);
  py::class_<Inputs>(module, "Inputs")
      .def(py::init<Float32Array, Int32Array, Index>())
      .def("compute_logits", &Inputs::compute_logits)
      .def("add_gradient", &Inputs::add_gradient, arg("parameters"), arg("row_indices"), arg("y"), arg("weight"),
           arg("offset"), arg("out").noconvert())
      .def("advance_sampler", &Inputs::advance_sampler, arg("state").noconvert(), arg("precision"), arg("row_indices"),
           arg("y"), arg("weight"), arg("offset"), py::kw_only(), arg("first_step"), arg("n_steps"), arg("batch_rows"),
           arg("rate"), arg("noise"), arg("prior_scale"), arg("floor"), arg("seed"), arg("n_threads") = 1);
}

}  // namespace steelyard
