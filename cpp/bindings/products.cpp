#include "core/products.hpp"

#include <pybind11/stl.h>

#include <algorithm>

#include "bindings/arrays.hpp"
#include "core/step.hpp"

namespace steelyard {
namespace {

using Codes = py::array_t<std::uint8_t, 0>;
using Indices = Dense<std::int32_t>;
// A column's index, tables, penalties, ranges, step count, bin count, and (term, function) pairs to project out.
using ColumnFields =
    std::tuple<Index, Dense<float>, Dense<float>, Indices, Index, Index, std::vector<std::pair<Index, std::int32_t>>>;

template <class T>
std::span<const T> get_span(const Dense<T>& values) {
  return {values.data(), static_cast<std::size_t>(values.size())};
}

bool are_all_within(std::span<const std::int32_t> values, Index low, Index high) {
  return std::ranges::all_of(values, [&](Index value) { return low <= value && value <= high; });
}

BinnedRows borrow_rows(const ProductTerms& terms, const Codes& codes, std::initializer_list<Index> lengths) {
  require(codes.ndim() == 2 && (codes.shape(0) <= 1 || codes.shape(1) == 0 || codes.strides(0) == 1),
          "codes must be a column-major table");
  for (const Index length : lengths) require(length == codes.shape(0), "every row of codes must have one weight");
  require(are_all_within(terms.columns, 0, codes.shape(1) - 1), "a term's column index is out of range for codes");
  return {codes.data(), codes.shape(1), codes.shape(0), codes.strides(1)};
}

ProductTerms make_terms(const Indices& columns, const Dense<float>& tables, const Indices& factors) {
  require(tables.size() == columns.size() * n_codes, "each factor must have a column and a table of n_codes values");
  require(factors.ndim() == 2 && are_all_within(get_span(factors), -1, columns.size() - 1),
          "factors must be a (terms, degree) table of factor indices");
  const auto copy_values = [](const auto& array) { return std::vector(array.data(), array.data() + array.size()); };
  return {copy_values(columns), copy_values(tables), copy_values(factors), factors.shape(0), factors.shape(1)};
}

void compute_values(const ProductTerms& terms, const Codes& codes, const Dense<float>& scale,
                    py::array_t<float, py::array::c_style> out) {
  const BinnedRows rows = borrow_rows(terms, codes, {scale.size()});
  require(out.ndim() == 2 && out.shape(0) >= terms.n_terms && out.shape(1) >= rows.n_rows,
          "out must be at least (terms, rows)");
  float* const data = out.mutable_data();
  const Index pitch = out.shape(1);
  const py::gil_scoped_release released;
  compute_term_values(terms, rows, scale.data(), data, pitch);
}

Dense<float> combine(const ProductTerms& terms, const Codes& codes, const Dense<float>& coefficients, int n_threads) {
  const BinnedRows rows = borrow_rows(terms, codes, {});
  require(coefficients.size() == terms.n_terms, "each term must have a coefficient");
  Dense<float> out(rows.n_rows);
  float* const data = out.mutable_data();
  {
    const py::gil_scoped_release released;
    combine_terms(terms, rows, coefficients.data(), data, n_threads);
  }
  return out;
}

ScannedColumn borrow_scanned_column(const ColumnFields& fields, Index n_terms, Index n_columns, Index n_ranges) {
  const auto& [column, tables, penalties, ranges, n_steps, n_bins, projected] = fields;
  const Index n_functions = penalties.size();
  require(0 <= column && column < n_columns, "a scanned column's index is out of range for codes");
  require(tables.size() == n_functions * n_codes, "each function must have a penalty and a table of n_codes values");
  require(0 <= n_steps && 2 * n_steps <= n_functions && n_steps < n_bins && n_bins <= n_codes,
          "a step count or bin count is out of range");
  require(ranges.size() == 2 * n_ranges && are_all_within(get_span(ranges), 0, n_functions),
          "all columns must have the same number of ranges, within their functions");
  ScannedColumn scanned{
      column, {tables.data(), penalties.data(), ranges.data(), n_functions, n_steps, n_bins, n_ranges}, {}};
  scanned.projected.resize(n_terms);
  for (const auto& [term, function] : projected) {
    require(0 <= term && term < n_terms && 0 <= function && function <= n_functions,
            "a projected term or function is out of range");
    scanned.projected[term].push_back(function);
  }
  return scanned;
}

py::tuple score_columns(const ProductTerms& terms, const Codes& codes, const std::vector<ColumnFields>& columns,
                        const Dense<float>& gradient, const Dense<float>& curvature, float relative_ridge,
                        float absolute_ridge, int n_threads) {
  const BinnedRows rows = borrow_rows(terms, codes, {gradient.size()});
  require(curvature.size() <= rows.n_rows, "curvature must not have more rows than codes");
  const Index n_ranges = columns.empty() ? 0 : std::get<3>(columns[0]).size() / 2;
  std::vector<ScannedColumn> scanned;
  for (const ColumnFields& fields : columns) {
    scanned.push_back(borrow_scanned_column(fields, terms.n_terms, rows.n_columns, n_ranges));
  }
  const Index padded_terms = (terms.n_terms + group_terms - 1) / group_terms * group_terms;
  const std::vector<Index> shape{std::ssize(columns), n_ranges, padded_terms};
  Indices best(shape);
  Dense<float> chi_squares(shape);
  std::int32_t* const best_data = best.mutable_data();
  float* const chi_square_data = chi_squares.mutable_data();
  {
    const py::gil_scoped_release released;
    score_extensions(terms, rows, scanned, get_span(gradient), get_span(curvature), {relative_ridge, absolute_ridge},
                     best_data, chi_square_data, std::max(1, n_threads));
  }
  return py::make_tuple(best, chi_squares);
}

}  // namespace

void bind_products(py::module_ module) {
  module.attr("n_codes") = n_codes;
  py::class_<ProductTerms>(module, "Terms")
      .def(py::init(&make_terms))
      .def("compute_values", compute_values, py::arg("codes"), py::arg("scale"), py::arg("out").noconvert())
      .def("combine", combine)
      .def("score_columns", score_columns);
}

}  // namespace steelyard
