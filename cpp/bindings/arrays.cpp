#include "bindings/arrays.hpp"

#include <string>

namespace steelyard {
namespace {

py::array to_float_array(py::handle values, const char* name) {
  if (!is_borrowable(values)) {
    throw py::type_error(std::string(name) + " must be an aligned array of native float32 or float64");
  }
  return py::reinterpret_borrow<py::array>(values);
}

Column make_column(const py::array& array, Index offset) {
  return {static_cast<const char*>(array.data()) + offset, array.strides(0), array.itemsize() == sizeof(double)};
}

}  // namespace

bool is_borrowable(py::handle values) {
  if (!py::isinstance<py::array>(values)) return false;
  using Api = py::detail::npy_api;
  const auto array = py::reinterpret_borrow<py::array>(values);
  const py::dtype type = array.dtype();
  const bool is_native = type.byteorder() != '>';  // every supported processor is little-endian
  return (type.num() == Api::NPY_DOUBLE_ || type.num() == Api::NPY_FLOAT_) && is_native &&
         (array.flags() & Api::NPY_ARRAY_ALIGNED_);
}

Column borrow_column(py::handle values, Index n_rows, const char* name) {
  const py::array array = to_float_array(values, name);
  if (array.ndim() != 1 || array.shape(0) != n_rows) {
    throw py::value_error(std::string(name) + " must have shape (" + std::to_string(n_rows) + ",), got " +
                          py::str(array.attr("shape")).cast<std::string>());
  }
  return make_column(array, 0);
}

Columns borrow_columns(py::handle rows) {
  Columns table;
  if (py::isinstance<py::list>(rows) || py::isinstance<py::tuple>(rows)) {
    for (py::handle values : rows) {
      if (table.columns.empty()) table.n_rows = static_cast<Index>(py::len(values));
      table.columns.push_back(borrow_column(values, table.n_rows, "each column"));
    }
    return table;
  }
  const py::array array = to_float_array(rows, "rows");
  if (array.ndim() != 1 && array.ndim() != 2) {
    throw py::value_error("rows must have 1 or 2 dimensions, got " + std::to_string(array.ndim()));
  }
  table.n_rows = array.shape(0);
  if (array.ndim() == 1) {
    table.columns.push_back(make_column(array, 0));
  } else {
    for (Index c = 0; c < array.shape(1); ++c) table.columns.push_back(make_column(array, c * array.strides(1)));
  }
  return table;
}

}  // namespace steelyard
