// Conversion of NumPy arrays to the core's non-owning column views.
#pragma once

#include <pybind11/numpy.h>
#include <pybind11/pybind11.h>

#include "core/columns.hpp"

namespace steelyard {

namespace py = pybind11;

// An array that pybind11 makes contiguous and of type T, copying only if it must.
template <class T>
using Dense = py::array_t<T, py::array::c_style | py::array::forcecast>;

// Returns whether `values` is an aligned array of native float32 or float64.
bool is_borrowable(py::handle values);

// Borrows a 1-D or 2-D array, or a list or tuple of 1-D arrays of one length. Each holds aligned,
// native float32 or float64 at any stride. The caller keeps `rows` alive.
Columns borrow_columns(py::handle rows);

// Borrows one such 1-D array, which must have `n_rows` entries.
Column borrow_column(py::handle values, Index n_rows, const char* name);

}  // namespace steelyard
