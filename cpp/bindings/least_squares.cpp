#include "core/least_squares.hpp"

#include <algorithm>

#include "bindings/arrays.hpp"
#include "core/standard_errors.hpp"

namespace steelyard {
namespace {

py::array_t<double> bound_gram(py::handle columns, py::handle weights, int n_threads) {
  const Columns table = borrow_columns(columns);
  const Column w = weights.is_none() ? make_ones_column() : borrow_column(weights, table.n_rows, "weights");
  py::array_t<double> result({table.n_columns(), table.n_columns()});
  double* out = result.mutable_data();
  {
    const py::gil_scoped_release release;
    compute_gram(table, w, std::max(1, n_threads), out);
  }
  return result;
}

Columns borrow_matching_columns(py::handle columns, Index n_rows, const char* name) {
  Columns table = borrow_columns(columns);
  if (table.columns.empty() || table.n_rows != n_rows) {
    throw py::value_error(std::string(name) + " must have at least one column of " + std::to_string(n_rows) + " rows");
  }
  return table;
}

py::tuple bound_solve(py::handle features, py::handle responses, py::handle weights, const py::list& folds,
                      bool intercept, double ridge, bool with_inverse, int n_threads) {
  Columns x = borrow_columns(features);
  if (x.columns.empty()) x.n_rows = borrow_columns(responses).n_rows;
  const Index n_rows = x.n_rows, n_features = x.n_columns();
  if (n_rows == 0) throw py::value_error("there must be at least one row");
  const Columns y = borrow_matching_columns(responses, n_rows, "responses");
  const Columns w =
      weights.is_none() ? Columns{{make_ones_column()}, n_rows} : borrow_matching_columns(weights, n_rows, "weights");
  LeastSquares problem{std::move(x), y.columns, w.columns, {}, intercept, ridge, with_inverse};
  std::vector<Dense<Index>> fold_arrays;
  for (py::handle fold : folds) {
    const Dense<Index>& rows = fold_arrays.emplace_back(py::cast<Dense<Index>>(fold));
    if (!std::all_of(rows.data(), rows.data() + rows.size(), [&](Index row) { return row >= 0 && row < n_rows; })) {
      throw py::value_error("folds must hold row numbers below " + std::to_string(n_rows));
    }
    problem.folds.push_back({rows.data(), 0, rows.size()});
  }

  py::array_t<double> solutions({problem.n_fits(), w.n_columns(), 1 + n_features, y.n_columns()});
  double* out = solutions.mutable_data();
  std::vector<Factorization> factorizations;
  {
    const py::gil_scoped_release release;
    factorizations = solve_least_squares(problem, std::max(1, n_threads), out);
  }
  py::dict stored;
  for (Index slot = 0; slot < std::ssize(factorizations); ++slot) {
    const Factorization& factorization = factorizations[slot];
    if (!factorization.is_stored) continue;
    const Index n_columns = std::ssize(factorization.shift) - (with_inverse ? 0 : factorization.rank);
    stored[py::make_tuple(slot / w.n_columns(), slot % w.n_columns())] =
        py::make_tuple(py::array_t<Index>(factorization.order.size(), factorization.order.data()),
                       py::array_t<double>(factorization.shift.size(), factorization.shift.data()),
                       py::array_t<double>({factorization.rank, n_columns}, factorization.solved.data()));
  }
  return py::make_tuple(solutions, stored);
}

py::tuple bound_standard_errors(py::handle features, py::handle responses, py::handle weights, bool intercept,
                                const Dense<double>& shift, const Dense<double>& from_unknowns,
                                const Dense<double>& to_outputs, bool classical, int n_threads) {
  const Columns x = borrow_columns(features);
  const Index n_rows = x.columns.empty() ? borrow_columns(responses).n_rows : x.n_rows;
  const Columns y = borrow_matching_columns(responses, n_rows, "responses");
  std::vector<Column> columns(intercept, make_ones_column());
  for (const Columns* block : {&x, &y}) columns.insert(columns.end(), block->columns.begin(), block->columns.end());
  const Index n_outputs = to_outputs.shape(0), rank = to_outputs.shape(1);
  if (shift.size() != std::ssize(columns) ||
      from_unknowns.size() != (rank + y.n_columns()) * (intercept + x.n_columns())) {
    throw py::value_error("the fit must have the shape of the features and responses");
  }
  const Column w = weights.is_none() ? make_ones_column() : borrow_column(weights, n_rows, "weights");
  const FittedRows fit{columns,          shift.data(), w, n_rows, y.n_columns(), rank, n_outputs, from_unknowns.data(),
                       to_outputs.data()};
  py::array_t<double> errors({n_outputs, y.n_columns()}), dof({n_outputs, y.n_columns()});
  double *const errors_out = errors.mutable_data(), *const dof_out = dof.mutable_data();
  {
    const py::gil_scoped_release release;
    compute_standard_errors(fit, classical, std::max(1, n_threads), errors_out, dof_out);
  }
  return py::make_tuple(errors, dof);
}

}  // namespace

void bind_least_squares(py::module_ module) {
  using namespace py::literals;
  module.def("compute_gram", bound_gram, "columns"_a, "weights"_a, "n_threads"_a);
  module.def("solve_least_squares", bound_solve, "features"_a, "responses"_a, "weights"_a, "folds"_a, "intercept"_a,
             "ridge"_a, "with_inverse"_a, "n_threads"_a);
  module.def("compute_standard_errors", bound_standard_errors, "features"_a, "responses"_a, "weights"_a, "intercept"_a,
             "shift"_a, "from_unknowns"_a, "to_outputs"_a, "classical"_a, "n_threads"_a);
}

}  // namespace steelyard
