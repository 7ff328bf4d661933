#include "core/standard_errors.hpp"

#include <cmath>
#include <numeric>

#include "simd/standard_errors.hpp"

namespace steelyard {
namespace {

// A row whose leverage is within this distance of 1 is fitted exactly, so its residual is uninformative.
constexpr double min_residual_dof = 1e-9;

PowerSums merge_power_sums(PowerSums a, PowerSums b) {
  if (a.size < b.size) std::swap(a, b);
  const double ratio = a.size > 0 ? b.size / a.size : 0, square = ratio * ratio;
  return {a.size, a.squares + square * b.squares, a.fourths + square * square * b.fourths};
}

double get_norm(PowerSums sums) { return sums.size * std::sqrt(sums.squares); }

}  // namespace

void compute_standard_errors(const FittedRows& fit, bool classical, int n_threads, double* errors, double* dof) {
  const StandardErrorKernels& kernels = standard_error_kernels();
  const Index m = std::ssize(fit.columns), n_responses = fit.n_responses, n_unknowns = m - n_responses;
  const Index n_outputs = fit.n_outputs, n_products = fit.rank + n_responses;
  // The sandwich sums for each response and output. The classical error has a sum for each output, then for each
  // response. The last entry's `squares` holds the residual degrees of freedom.
  const Index n_sums = classical ? n_outputs + n_responses : n_responses * n_outputs;

  const auto visit = [&](RowRange rows, double* panel, PowerSums* sums) {
    const Index n = rows.count;
    double* const u = panel + std::max(m, n_outputs) * panel_pitch;
    double *const residuals = u + fit.rank * panel_pitch, *const w = u + n_products * panel_pitch;
    double *const row_dof = w + panel_pitch, *const factor = row_dof + panel_pitch;
    pack_panel(fit.columns, fit.shift, rows, panel);
    pack_panel({&fit.weights, 1}, nullptr, rows, w);
    gram_kernels().multiply(panel, n_unknowns, fit.from_unknowns, n_products, n, u);
    for (Index y = 0; y < n_responses; ++y) {
      for (Index i = 0; i < n; ++i) residuals[y * panel_pitch + i] -= panel[(n_unknowns + y) * panel_pitch + i];
    }
    kernels.apply_weights(u, n_products, fit.rank, w, n, row_dof);
    double* const influences = panel;
    gram_kernels().multiply(u, fit.rank, fit.to_outputs, n_outputs, n, influences);

    std::vector<PowerSums> panel_sums(n_sums + 1);
    panel_sums.back() = {1, std::reduce(row_dof, row_dof + n), 0};
    std::fill_n(factor, panel_rows, classical ? 1.0 : 0.0);
    if (classical) {
      kernels.sum_powers(influences, n_outputs, factor, n, panel_sums.data());
      for (Index y = 0; y < n_responses; ++y) {
        kernels.sum_powers(factor, 1, residuals + y * panel_pitch, n, &panel_sums[n_outputs + y]);
      }
    } else {
      for (Index i = 0; i < n; ++i) {
        if (std::abs(row_dof[i]) >= min_residual_dof) continue;
        row_dof[i] = HUGE_VAL;
        for (Index o = 0; o < n_outputs && w[i] != 0; ++o) {
          if (double& influence = influences[o * panel_pitch + i]; std::abs(influence) > min_residual_dof)
            influence = std::nan("");
        }
      }
      for (Index y = 0; y < n_responses; ++y) {
        for (Index i = 0; i < n; ++i) factor[i] = residuals[y * panel_pitch + i] / row_dof[i];
        kernels.sum_powers(influences, n_outputs, factor, n, &panel_sums[y * n_outputs]);
      }
    }
    std::transform(panel_sums.begin(), panel_sums.end(), sums, sums, merge_power_sums);
  };
  const auto sums =
      reduce_panels<PowerSums>({nullptr, 0, fit.n_rows}, n_sums + 1, std::max(m, n_outputs) + n_products + 3, n_threads,
                               visit, merge_power_sums);

  const double residual_dof = sums.back().squares;
  const double sqrt_dof =
      residual_dof > min_residual_dof * static_cast<double>(n_unknowns) ? std::sqrt(residual_dof) : std::nan("");
  for (Index o = 0; o < n_outputs; ++o) {
    for (Index y = 0; y < n_responses; ++y, ++errors, ++dof) {
      if (classical) {
        *errors = get_norm(sums[o]) * get_norm(sums[n_outputs + y]) / sqrt_dof;
        *dof = residual_dof;
      } else {
        const PowerSums terms = sums[y * n_outputs + o];
        *errors = get_norm(terms);
        *dof = std::fmin(residual_dof, 2 * terms.squares * terms.squares / terms.fourths);
      }
    }
  }
}

}  // namespace steelyard
