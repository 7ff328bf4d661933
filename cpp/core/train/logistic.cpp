#include "core/train/logistic.hpp"

#include <functional>

#include "core/gram.hpp"
#include "core/step.hpp"

namespace steelyard {

// The Hessian is the Gram matrix of the design under the curvature c. With one more column, slope / c, that matrix
// also holds the gradient, so one product gives both.
LogisticDerivatives compute_logistic_derivatives(const Columns& design, std::span<const double> coefficients,
                                                 Column offset, Column y, Column weight, float* slopes, int n_threads) {
  const Index m = design.n_columns(), loss_index = get_sums_size(m + 1);
  const Column per_row[] = {offset, y, weight};
  const auto sums = reduce_panels<double>(
      {nullptr, 0, design.n_rows}, loss_index + 1, m + 4 + scratch_columns, n_threads,
      [&](RowRange rows, double* panel, double* partial) {
        double *const logit = panel + m * panel_pitch, *const label = logit + panel_pitch;
        double *const w = label + panel_pitch, *const rest = w + panel_pitch;
        pack_panel(per_row, nullptr, rows, logit);
        if (m) {
          pack_panel(design.columns, nullptr, rows, panel);
          gram_kernels().multiply(panel, m, coefficients.data(), 1, rows.count, rest);
          std::transform(logit, logit + rows.count, rest, logit, std::plus());
        }
        double *const slope = logit, *const curvature = w;
        partial[loss_index] += logistic_kernels().compute_cross_entropy(logit, label, w, rows.count, slope, curvature);
        if (slopes) column_kernels().narrow_to_floats(slope, rows.count, slopes + rows.first);
        if (!m) return;
        for (Index i = 0; i < rows.count; ++i) slope[i] /= curvature[i] + 1e-300;
        gram_kernels().accumulate(panel, m + 1, curvature, rows.count, rest, partial, {});
      },
      std::plus());
  LogisticDerivatives result{sums[loss_index], std::vector<double>(m), std::vector<double>(m * m)};
  for (Index i = 0; i < m; ++i) {
    result.gradient[i] = sums[i * (m + 1) + m];
    for (Index j = 0; j < m; ++j) result.hessian[i * m + j] = sums[std::min(i, j) * (m + 1) + std::max(i, j)];
  }
  return result;
}

void compute_quadratic_logits(const QuadraticRows& rows, const float* coefficients, double* out, int n_threads) {
  const Blocks blocks{rows.n_rows, 8 * panel_rows};
  parallel_for(blocks.count(), n_threads, [&](Index block, int) {
    const Index first = blocks.first(block);
    logistic_kernels().compute_quadratic_logits(rows, first, blocks.length(block), coefficients, out + first);
  });
}

// A panel's rows are still in the cache when their slopes are known, so the table is read from memory once.
std::vector<double> compute_quadratic_gradient(const QuadraticRows& rows, std::span<const float> coefficients,
                                               Column offset, Column y, Column weight, float* slopes, int n_threads) {
  const LogisticKernels& kernels = logistic_kernels();
  const Index size = std::ssize(coefficients);
  const Column per_row[] = {offset, y, weight};
  const auto add_panel = [&](RowRange range, double* panel, double* partial) {
    double *const logit = panel, *const label = logit + panel_pitch, *const w = label + panel_pitch;
    double *const quadratic = w + panel_pitch, *const slope = logit;
    pack_panel(per_row, nullptr, range, panel);
    kernels.compute_quadratic_logits(rows, range.first, range.count, coefficients.data(), quadratic);
    std::transform(logit, logit + range.count, quadratic, logit, std::plus());
    partial[size] += kernels.compute_cross_entropy(logit, label, w, range.count, slope, w);
    column_kernels().narrow_to_floats(slope, range.count, slopes + range.first);
    Aligned<float> gradient(size);
    kernels.add_quadratic_gradient(rows, range.first, range.count, slope, gradient.data());
    std::transform(partial, partial + size, gradient.begin(), partial, std::plus());
  };
  return reduce_panels<double>({nullptr, 0, rows.n_rows}, size + 1, 4, n_threads, add_panel, std::plus());
}

}  // namespace steelyard
