#include "core/train/tilt.hpp"

#include <functional>

#include "core/gram.hpp"

namespace steelyard {

// As for the logistic loss, one Gram matrix of the terms and slope / curvature holds the Hessian and the gradient.
TiltDerivatives compute_tilt_derivatives(const TiltedRows& input, std::span<const double> coefficients, double* ratios,
                                         bool diagonal, int n_threads) {
  const Index m = input.columns.n_columns(), loss_index = get_sums_size(m + 1);
  const Column per_row[] = {input.ratio, input.weight};
  const auto sums = reduce_panels<double>(
      {nullptr, 0, input.columns.n_rows}, loss_index + 2, m + 3 + scratch_columns, n_threads,
      [&](RowRange rows, double* panel, double* partial) {
        double *const tilt = panel + m * panel_pitch, *const ratio = tilt + panel_pitch;
        double* const weight = ratio + panel_pitch;
        pack_panel(input.columns.columns, nullptr, rows, panel);
        pack_panel(per_row, nullptr, rows, ratio);
        for (Index j = 0; j < m; ++j) tilt_kernels().evaluate_term(input.terms[j], rows.count, panel + j * panel_pitch);
        gram_kernels().multiply(panel, m, coefficients.data(), 1, rows.count, tilt);
        const TiltSums result = tilt_kernels().apply_tilt(tilt, ratio, weight, input.unit, input.cap, rows.count);
        partial[loss_index] += result.loss;
        partial[loss_index + 1] += result.squares;
        if (ratios) {
          std::copy_n(ratio, rows.count, ratios + rows.first);
        } else if (diagonal) {
          for (Index j = 0; j < m; ++j) {
            const TermMoments moments = tilt_kernels().sum_moments(panel + j * panel_pitch, tilt, weight, rows.count);
            partial[j * (m + 1) + m] += moments.gradient;
            partial[j * (m + 1) + j] += moments.curvature;
          }
        } else {
          gram_kernels().accumulate(panel, m + 1, weight, rows.count, weight + panel_pitch, partial, {});
        }
      },
      std::plus());
  TiltDerivatives result{{sums[loss_index], sums[loss_index + 1]}, std::vector<double>(m), std::vector<double>(m * m)};
  for (Index i = 0; i < m; ++i) {
    result.gradient[i] = sums[i * (m + 1) + m];
    for (Index j = 0; j < m; ++j) result.hessian[i * m + j] = sums[std::min(i, j) * (m + 1) + std::max(i, j)];
  }
  return result;
}

}  // namespace steelyard
