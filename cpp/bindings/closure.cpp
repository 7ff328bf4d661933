#include "core/closure.hpp"

#include <pybind11/stl.h>

#include <array>
#include <bit>

#include "bindings/arrays.hpp"
#include "core/boxes.hpp"
#include "core/parallel.hpp"

namespace steelyard {
namespace {

// Copies records that consist of doubles into the rows of a 2-D array.
template <class Record>
py::array_t<double> to_row_array(const std::vector<Record>& records) {
  return py::array_t<double>({std::ssize(records), Index{sizeof(Record) / sizeof(double)}},
                             reinterpret_cast<const double*>(records.data()));
}

py::list bound_compare_columns(py::handle source_rows, py::handle source_weight_rows, py::handle target_rows,
                               py::handle target_weight, const Dense<float>& multipliers,
                               const Dense<double>& design_effects, bool detailed, int n_threads) {
  const Columns source = borrow_columns(source_rows), target = borrow_columns(target_rows);
  const Columns source_weights = borrow_columns(source_weight_rows);
  const Columns target_weights{{borrow_column(target_weight, target.n_rows, "target_weight")}, target.n_rows};
  if (source.n_columns() != target.n_columns() || source.n_rows == 0 || target.n_rows == 0) {
    throw py::value_error("source and target must have the same columns and at least one row each");
  }
  if (source_weights.n_rows != source.n_rows || source_weights.n_columns() < 1 ||
      source_weights.n_columns() > max_weight_vectors) {
    throw py::value_error("source_weights must be 1 to 3 arrays with one entry per source row");
  }
  if (multipliers.ndim() != 3 || multipliers.shape(0) < 1 || multipliers.shape(1) != max_bridge_steps ||
      multipliers.shape(2) != replicates_per_group) {
    throw py::value_error("multipliers must have shape (groups, *multiplier_shape)");
  }
  if (design_effects.size() != source.n_columns() * source_weights.n_columns()) {
    throw py::value_error("design_effects must have one entry per column and weight vector");
  }
  const ComparisonOptions options{
      {multipliers.data(), multipliers.shape(0)}, design_effects.data(), detailed, n_threads};
  std::vector<ColumnComparison> results;
  {
    const py::gil_scoped_release release;
    results = compare_columns(source, source_weights, target, target_weights, options);
  }
  py::list out;
  for (const auto& result : results)
    out.append(py::make_tuple(to_row_array(result.distances), to_row_array(result.profile)));
  return out;
}

using DoubleQuad = std::array<double, 4>;

std::pair<double, double> bound_score_box(const DoubleQuad& box, const DoubleQuad& samples, double penalty) {
  const auto sums = std::bit_cast<BoxSums>(box);
  const auto totals = std::bit_cast<WeightStatistics>(samples);
  return {compute_box_z_score(sums, totals), score_box(sums, totals, penalty)};
}

py::array_t<double> find_best_boxes(const Dense<std::uint16_t>& codes, const Dense<Index>& sizes,
                                    const std::vector<std::vector<Index>>& groups, const Dense<Index>& rows,
                                    Index n_source, const Dense<double>& weight, const DoubleQuad& samples,
                                    double penalty, Index resolution, int n_threads) {
  if (codes.ndim() != 2 || sizes.size() != 2 * codes.shape(0) || weight.size() != codes.shape(1) || resolution < 1) {
    throw py::value_error(
        "codes must have shape (variables, rows), with two sizes per variable and one weight per row");
  }
  std::vector<BinnedColumn> columns;
  for (Index c = 0; c < codes.shape(0); ++c) {
    columns.push_back({codes.data() + c * codes.shape(1), sizes.data()[2 * c], sizes.data()[2 * c + 1]});
    if (columns[c].n_ordered < 0 || columns[c].n_ordered > columns[c].n_bins) {
      throw py::value_error("a variable's ordered bin count must be between 0 and its bin count");
    }
  }
  const BoxSearch search{std::span(rows.data(), rows.size()),      n_source, weight.data(),
                         std::bit_cast<WeightStatistics>(samples), penalty,  resolution};
  if (std::ranges::any_of(search.rows, [n = weight.size()](Index row) { return row < 0 || row >= n; })) {
    throw py::value_error("an index in rows is out of range for codes");
  }
  std::vector<Box> boxes(groups.size());
  {
    const py::gil_scoped_release release;
    parallel_for(std::ssize(groups), n_threads, [&](Index task, int) {
      const std::vector<Index>& group = groups[task];
      boxes[task] = find_best_box(columns.at(group.at(0)), group.size() > 1 ? &columns.at(group[1]) : nullptr, search);
    });
  }
  return to_row_array(boxes);
}

}  // namespace

void bind_closure(py::module_ module) {
  module.attr("multiplier_shape") = py::make_tuple(max_bridge_steps, replicates_per_group);
  module.def("compare_columns", bound_compare_columns, py::arg("source"), py::arg("source_weights"), py::arg("target"),
             py::arg("target_weight"), py::arg("multipliers"), py::arg("design_effects"), py::arg("detailed"),
             py::arg("n_threads"));
  module.def("score_box", bound_score_box, py::arg("box"), py::arg("samples"), py::arg("penalty"));
  module.def("find_best_boxes", find_best_boxes, py::arg("codes"), py::arg("sizes"), py::arg("groups"), py::arg("rows"),
             py::arg("n_source"), py::arg("weight"), py::arg("samples"), py::arg("penalty"), py::arg("resolution"),
             py::arg("n_threads"));
}

}  // namespace steelyard
