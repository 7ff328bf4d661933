#include "core/histograms.hpp"

#include <algorithm>
#include <cmath>
#include <string>

#include "bindings/arrays.hpp"
#include "core/chi_square.hpp"

namespace steelyard {
namespace {

std::span<const double> borrow_edges(py::handle values, std::size_t column) {
  const auto describe_edges = [&] { return "the edges of column " + std::to_string(column); };
  if (!py::isinstance<Dense<double>>(values)) throw py::type_error(describe_edges() + " must be contiguous float64");
  const Index n_edges = static_cast<Index>(py::len(values));
  if (n_edges < 2 || n_edges > max_bins + 1) {
    throw py::value_error(describe_edges() + " must make 1 to " + std::to_string(max_bins) + " bins, got " +
                          std::to_string(n_edges - 1));
  }
  const std::span edges(reinterpret_cast<const double*>(borrow_column(values, n_edges, "edges").data), n_edges);
  if (std::adjacent_find(edges.begin(), edges.end(), [](double a, double b) { return !(a <= b); }) != edges.end()) {
    throw py::value_error(describe_edges() + " must increase");
  }
  return edges;
}

py::tuple bound_fill_histograms(py::handle rows, py::tuple edge_arrays, py::tuple weight_arrays, int n_threads) {
  const Columns table = borrow_columns(rows);
  if (edge_arrays.size() != table.columns.size()) throw py::value_error("there must be one array of edges per column");
  std::vector<std::span<const double>> edges;
  Index width = 3;
  for (py::handle values : edge_arrays) {
    edges.push_back(borrow_edges(values, edges.size()));
    width = std::max<Index>(width, std::ssize(edges.back()) + 2);
  }
  std::vector<std::optional<Column>> weights;
  for (py::handle values : weight_arrays) {
    weights.push_back(values.is_none() ? std::nullopt : std::optional(borrow_column(values, table.n_rows, "weights")));
  }
  py::array_t<double> out({std::ssize(weights), Index{2}, table.n_columns(), width});
  double* const data = out.mutable_data();
  {
    const py::gil_scoped_release released;
    fill_histograms(table, edges, weights, width, data, n_threads);
  }
  return py::make_tuple(out, std::all_of(data, data + out.size(), [](double sum) { return std::isfinite(sum); }));
}

py::array_t<double> bound_finite_ranges(py::handle rows, int n_threads) {
  const Columns table = borrow_columns(rows);
  py::array_t<double> out({table.n_columns(), Index{2}});
  double* const data = out.mutable_data();
  {
    const py::gil_scoped_release released;
    compute_finite_ranges(table, data, n_threads);
  }
  return out;
}

py::tuple compare_shapes(const Dense<double>& source_sums, const Dense<double>& source_squares,
                         const Dense<double>& target_sums, const Dense<double>& target_squares,
                         bool include_source_variance, bool include_target_variance, bool ordered) {
  const auto to_bin_span = [&](const Dense<double>& values) {
    if (values.size() != source_sums.size()) throw py::value_error("the histograms must have the same bins");
    return std::span(values.data(), static_cast<std::size_t>(values.size()));
  };
  const BinnedSample source{to_bin_span(source_sums), to_bin_span(source_squares), include_source_variance};
  const BinnedSample target{to_bin_span(target_sums), to_bin_span(target_squares), include_target_variance};
  const ChiSquare result = compute_chi_square(source, target, ordered);
  return py::make_tuple(result.statistic, result.ndf, result.distance);
}

}  // namespace

void bind_histograms(py::module_ module) {
  using namespace py::literals;
  module.attr("max_bins") = max_bins;
  module.def("fill_histograms", bound_fill_histograms, "columns"_a, "edges"_a, "weights"_a, "n_threads"_a);
  module.def("compute_chi_square", compare_shapes, "source_sums"_a, "source_squares"_a, "target_sums"_a,
             "target_squares"_a, "include_source_variance"_a, "include_target_variance"_a, "ordered"_a);
  module.def("compute_finite_ranges", bound_finite_ranges, "columns"_a, "n_threads"_a);
}

}  // namespace steelyard
