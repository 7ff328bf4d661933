// Standard errors of a weighted least-squares fit. kernels/least_squares.py has the formulas.
#pragma once

#include "core/panels.hpp"

namespace steelyard {

// The matrices are row-major. The columns x of the unknowns and y of the responses have `shift` subtracted.
struct FittedRows {
  ColumnSpan columns;  // x, then y
  const double* shift;
  Column weights;
  Index n_rows, n_responses, rank, n_outputs;
  const double* from_unknowns;  // (rank + responses, unknowns): gives u = T'x, then the fitted values
  const double* to_outputs;     // (outputs, rank), of magnitude about 1: gives z from u
};

// Writes errors and their degrees of freedom, each (outputs, responses).
void compute_standard_errors(const FittedRows& fit, bool classical, int n_threads, double* errors, double* dof);

}  // namespace steelyard
