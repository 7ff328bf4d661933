#include "core/weights.hpp"

#include <pybind11/stl.h>

#include <algorithm>
#include <cmath>
#include <optional>
#include <string_view>
#include <tuple>

#include "bindings/arrays.hpp"
#include "core/compose.hpp"

namespace steelyard {
namespace {

using FactorFields = std::tuple<std::string_view, double, std::optional<double>, double, double>;

py::array prepare_output(const py::object& out_argument, Index n_rows, bool is_double) {
  if (out_argument.is_none()) return is_double ? py::array(py::array_t<double>(n_rows)) : py::array_t<float>(n_rows);
  borrow_column(out_argument, n_rows, "out");
  const auto out = py::reinterpret_borrow<py::array>(out_argument);
  if (!out.writeable() || !(out.flags() & py::array::c_style)) {
    throw py::value_error("out must be writeable and contiguous");
  }
  return out;
}

// Returns whether `values` needs no conversion. An ndarray subclass might have a mask.
bool is_native_vector(py::handle values) {
  return Py_TYPE(values.ptr()) == py::detail::npy_api::get().PyArray_Type_ && is_borrowable(values) &&
         py::reinterpret_borrow<py::array>(values).ndim() == 1;
}

py::object compose_arrays(py::list logits, const std::vector<FactorFields>& fields, py::object prior,
                          std::optional<double> max_ratio, double scale, bool as_log, py::object out_argument,
                          int n_threads) {
  if (logits.empty() || fields.size() != logits.size()) throw py::value_error("each factor needs one array of logits");
  if (!std::all_of(logits.begin(), logits.end(), is_native_vector) || !(prior.is_none() || is_native_vector(prior))) {
    return py::none();
  }
  Columns inputs{{}, static_cast<Index>(py::len(logits[0]))};
  inputs.columns.reserve(fields.size() + 1);
  for (py::handle values : logits) {
    inputs.columns.push_back(borrow_column(values, inputs.n_rows, "each stage of logits"));
  }
  if (!prior.is_none()) inputs.columns.push_back(borrow_column(prior, inputs.n_rows, "prior"));
  std::vector<Factor> factors;
  factors.reserve(fields.size());
  for (const auto& [mode, temperature, stage_max, power, offset] : fields) {
    factors.push_back(make_factor(mode, temperature, stage_max.value_or(HUGE_VAL), power, offset));
  }
  const RatioSpec spec{factors.data(), std::ssize(factors), max_ratio.value_or(HUGE_VAL), scale, as_log};
  bool is_double = false;
  for (const Column& input : inputs.columns) is_double |= input.is_double;
  py::array out = prepare_output(out_argument, inputs.n_rows, is_double);
  const bool out_is_double = out.itemsize() == sizeof(double);
  void* const data = out.mutable_data();
  Index bad_row;
  {
    const py::gil_scoped_release released;
    bad_row = compose(spec, inputs, data, out_is_double, n_threads);
  }
  return py::make_tuple(out, bad_row);
}

auto summarize_array(py::array weights, double scale, int n_threads) {
  const Index n_rows = weights.size();
  const Column column = borrow_column(weights, n_rows, "weights");
  const py::gil_scoped_release released;
  const WeightSums s = summarize_weights(column, n_rows, scale, HUGE_VAL, n_threads);
  return std::tuple(s.sum, s.squares, s.negative_sum, s.min, s.max, Index(s.n_negative), Index(s.n_zero));
}

py::tuple clip_array(py::array weights, double cap, int n_threads) {
  const Index n_rows = weights.size();
  const Column column = borrow_column(weights, n_rows, "weights");
  py::array out = prepare_output(py::none(), n_rows, column.is_double);
  void* const data = out.mutable_data();
  ClippedTotals removed;
  {
    const py::gil_scoped_release released;
    removed = clip_weights(column, n_rows, cap, data, n_threads);
  }
  return py::make_tuple(out, Index(removed.n_rows), removed.weight);
}

py::array_t<double> select_from_array(py::array weights, double threshold, int n_threads) {
  const Index n_rows = weights.size();
  const Column column = borrow_column(weights, n_rows, "weights");
  std::vector<std::vector<double>> chunks;
  {
    const py::gil_scoped_release released;
    chunks = select_above(column, n_rows, threshold, n_threads);
  }
  Index n_selected = 0;
  for (const auto& chunk : chunks) n_selected += static_cast<Index>(chunk.size());
  py::array_t<double> selected(n_selected);
  double* next = selected.mutable_data();
  for (const auto& chunk : chunks) next = std::copy(chunk.begin(), chunk.end(), next);
  return selected;
}

auto highest_cap_for_array(py::array weights, double threshold, Dense<double> tail, double min_ess, int n_threads) {
  const Index n_rows = weights.size();
  const Column column = borrow_column(weights, n_rows, "weights");
  const std::span sorted(tail.data(), tail.size());
  const py::gil_scoped_release released;
  const CapSearch result = find_highest_cap(column, n_rows, threshold, sorted, min_ess, n_threads);
  return std::tuple(result.cap, result.best_ess);
}

}  // namespace

void bind_weights(py::module_ module) {
  using namespace py::literals;
  module.def("compose_weights", compose_arrays, "logits"_a, "factors"_a, "prior"_a, "max_ratio"_a, "scale"_a,
             "as_log"_a, "out"_a, "n_threads"_a);
  module.def("summarize_weights", summarize_array, "weights"_a, "scale"_a, "n_threads"_a);
  module.def("find_highest_cap", highest_cap_for_array, "weights"_a, "threshold"_a, "tail"_a, "min_ess"_a,
             "n_threads"_a);
  module.def("clip_weights", clip_array, "weights"_a, "cap"_a, "n_threads"_a);
  module.def("select_above", select_from_array, "weights"_a, "threshold"_a, "n_threads"_a);
}

}  // namespace steelyard
