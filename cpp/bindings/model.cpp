#include <pybind11/stl.h>

#include <cmath>
#include <optional>
#include <string>
#include <tuple>

#include "bindings/arrays.hpp"
#include "core/compose.hpp"
#include "core/program.hpp"
#include "core/steps.hpp"

namespace steelyard {
namespace {

using Array = Dense<double>;
using IndexArray = Dense<std::int32_t>;
using FactorFields = std::tuple<std::string, double, std::optional<double>, double, double>;

template <class T>
std::span<const T> to_span(const Dense<T>& array) {
  return {array.data(), static_cast<std::size_t>(array.size())};
}

std::vector<DoubleSpan> to_spans(const std::vector<Array>& arrays) {
  std::vector<DoubleSpan> spans;
  for (const Array& array : arrays) spans.push_back(to_span(array));
  return spans;
}

Activation parse_activation(const std::string& name) {
  if (name == "relu") return Activation::relu;
  if (name == "tanh") return Activation::tanh;
  if (name == "logistic") return Activation::logistic;
  if (name == "smooth") return Activation::smooth;
  if (name == "identity") return Activation::identity;
  throw py::value_error("activation must be relu, tanh, logistic, smooth or identity, got '" + name + "'");
}

Step make_network(const std::vector<Array>& weights, const std::vector<Array>& biases, const std::string& activation,
                  bool in_float32) {
  return make_network_step(to_spans(weights), to_spans(biases), parse_activation(activation), in_float32);
}

Step make_polynomial(IndexArray factors, Array coefficients, IndexArray column, IndexArray n_knots, Array knots,
                     Array values, Array missing, Index n_inputs) {
  const CurveArrays curves{to_span(column), to_span(n_knots), to_span(knots), to_span(values), to_span(missing)};
  return make_polynomial_step(to_span(factors), to_span(coefficients), curves, n_inputs);
}

using ForestFields = std::tuple<IndexArray, IndexArray, Array, Dense<bool>, IndexArray, IndexArray, Array, IndexArray,
                                Array, double, IndexArray>;

Step make_forests(const std::vector<ForestFields>& members, Index n_inputs, bool in_float32) {
  std::vector<ForestArrays> arrays;
  for (const auto& [roots, column, threshold, missing_left, left, right, value, flip_node, flip_at, weight, inputs] :
       members) {
    arrays.push_back({to_span(roots), to_span(column), to_span(left), to_span(right), to_span(flip_node),
                      to_span(threshold), to_span(value), to_span(flip_at), to_span(missing_left), weight,
                      to_span(inputs)});
  }
  const py::gil_scoped_release released;
  return make_forest_step(arrays, n_inputs, in_float32);
}

Program make_program(const py::list& node_list, const std::vector<Index>& logits,
                     const std::vector<FactorFields>& fields, std::optional<double> max_ratio) {
  std::vector<Node> nodes;
  for (const py::handle node : node_list) {
    nodes.push_back(py::isinstance<py::int_>(node) ? Node(node.cast<Index>())
                                                   : Node(node.cast<std::variant_alternative_t<1, Node>>()));
  }
  std::vector<Factor> factors;
  for (const auto& [mode, temperature, stage_max, power, offset] : fields) {
    factors.push_back(make_factor(mode, temperature, stage_max.value_or(HUGE_VAL), power, offset));
  }
  return {std::move(nodes), logits, factors, max_ratio.value_or(HUGE_VAL)};
}

py::tuple run(const Program& program, py::handle rows, bool as_log, int n_threads) {
  const Columns table = borrow_columns(rows);
  Array out({program.n_results(), table.n_rows});
  double* const data = out.mutable_data();
  Index bad_row;
  {
    const py::gil_scoped_release released;
    bad_row = program.run(table, as_log, data, n_threads);
  }
  return py::make_tuple(out, bad_row);
}

Index count_rows_outside(py::handle rows, Array lows, Array highs, int n_threads) {
  const Columns table = borrow_columns(rows);
  const py::gil_scoped_release released;
  return count_outside(table, to_span(lows), to_span(highs), n_threads);
}

}  // namespace

void bind_model(py::module_ module) {
  py::class_<Step>(module, "Step").def_readonly("n_outputs", &Step::n_outputs);
  module.def("make_scale_step", make_scale_step);
  module.def("make_rounding_step", make_rounding_step);
  module.def("make_indicator_step", make_indicator_step);
  module.def("make_curve_step", [](Array knots, Array values, double missing) {
    return make_curve_step(to_span(knots), to_span(values), missing);
  });
  module.def("make_sum_step", [](Array weights, double offset, double low, double high) {
    return make_sum_step(to_span(weights), offset, low, high);
  });
  module.def("make_grid_step", [](const std::vector<Array>& cuts, Array values) {
    return make_grid_step(to_spans(cuts), to_span(values));
  });
  module.def("make_lookup_step",
             [](Dense<float> values) { return make_lookup_step(to_span(values), values.shape(1)); });
  module.def("make_quadratic_step",
             [](Array matrix, Array linear) { return make_quadratic_step(to_span(matrix), to_span(linear)); });
  module.def("make_polynomial_step", make_polynomial);
  module.def("make_network_step", make_network);
  module.def("make_forest_step", make_forests);
  module.def("make_oblivious_step",
             [](IndexArray column, Array threshold, Dense<std::int8_t> leaves, int depth, Index n_inputs) {
               return make_oblivious_step(to_span(column), to_span(threshold), to_span(leaves), depth, n_inputs);
             });
  py::class_<Program>(module, "Program")
      .def(py::init(&make_program))
      .def("estimate_ns_per_row", &Program::nanoseconds_per_row)
      .def("run", run);
  module.def("count_outside", count_rows_outside);
}

}  // namespace steelyard
