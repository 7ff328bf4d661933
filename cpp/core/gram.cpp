#include "core/gram.hpp"

#include <cmath>
#include <cstdint>
#include <cstdlib>
#include <functional>

#include "simd/least_squares.hpp"

namespace steelyard {
namespace {

// Returns one column for each memory region that consecutive rows fill densely enough to be worth prefetching.
std::vector<Column> find_dense_streams(ColumnSpan columns, ColumnSpan weights) {
  std::vector<Column> streams;
  for (ColumnSpan chunk : {columns, weights}) {
    for (auto first = chunk.begin(), last = first; first != chunk.end(); first = last) {
      last = std::find_if(first + 1, chunk.end(), [&](const Column& other) {
        const auto distance =
            reinterpret_cast<std::intptr_t>(other.data) - reinterpret_cast<std::intptr_t>(first->data);
        return other.stride != first->stride || std::abs(distance) >= first->stride;
      });
      if (first->stride > 0 && first->stride <= 64 + 8 * (last - first)) streams.push_back(*first);
    }
  }
  return streams;
}

// Packs the columns unchanged into `panel`, and their weights times `weight_scale` into `w`.
void pack_in_frame(ColumnSpan columns, Column weights, double weight_scale, RowRange rows, double* panel, double* w) {
  pack_panel(columns, nullptr, rows, panel);
  pack_panel({&weights, 1}, nullptr, rows, w);
  for (Index i = 0; i < rows.count; ++i) w[i] *= weight_scale;
}

}  // namespace

Column make_ones_column() {
  static const double one = 1;
  return {reinterpret_cast<const char*>(&one), 0, true};
}

std::vector<double> compute_gram_sums(ColumnSpan columns, const double* shift, ColumnSpan weights, RowRange rows,
                                      int n_threads) {
  const GramKernels& kernels = gram_kernels();
  const Index m = std::ssize(columns), n_weights = std::ssize(weights), size = n_weights * get_sums_size(m);
  const bool is_streamed = !rows.row_indices && rows.count * m > cached_doubles / 4;
  const auto streams = is_streamed ? find_dense_streams(columns, weights) : std::vector<Column>();
  return reduce_panels<double>(
      rows, size, m + 1 + scratch_columns, n_threads,
      [&](RowRange chunk, double* panel, double* sums) {
        double* w = panel + m * panel_pitch;
        pack_panel(columns, shift, chunk, panel);
        const Index next = chunk.first + chunk.count, n_next = std::min(panel_rows, rows.first + rows.count - next);
        for (Index b = 0; b < n_weights; ++b) {
          pack_panel(weights.subspan(b, 1), nullptr, chunk, w);
          kernels.accumulate(panel, m, w, chunk.count, w + panel_pitch, sums + b * get_sums_size(m),
                             {streams.data(), b == 0 ? std::ssize(streams) : 0, next, n_next});
        }
      },
      std::plus());
}

double compute_relative_residual(ColumnSpan columns, const double* shift, const double* coefficients, Column weights,
                                 Index n_rows, int n_threads) {
  const GramKernels& kernels = gram_kernels();
  const Index m = std::ssize(columns);
  const auto sums = reduce_panels<double>(
      {nullptr, 0, n_rows}, get_sums_size(2), m + 2 + scratch_columns, n_threads,
      [&](RowRange chunk, double* panel, double* partial) {
        double *const combined = panel + m * panel_pitch, *const w = combined + panel_pitch;
        pack_panel(columns, shift, chunk, panel);
        pack_panel({&weights, 1}, nullptr, chunk, w);
        kernels.multiply(panel, m, coefficients, 1, chunk.count, combined);
        kernels.accumulate(combined - panel_pitch, 2, w, chunk.count, w + panel_pitch, partial, {});
      },
      std::plus());
  return sums[5] / sums[4];
}

std::vector<double> compute_max_deviations(ColumnSpan columns, const Frame& frame, Column weights, Index n_rows,
                                           int n_threads) {
  const Index m = std::ssize(columns);
  return reduce_panels<double>(
      {nullptr, 0, n_rows}, m, m + 1, n_threads,
      [&](RowRange chunk, double* panel, double* max_deviation) {
        double* w = panel + m * panel_pitch;
        pack_in_frame(columns, weights, frame.weight_scale, chunk, panel, w);
        least_squares_kernels().update_max_deviations(panel, m, frame.shift.data(), w, chunk.count, max_deviation);
      },
      [](double a, double b) { return std::max(a, b); });
}

std::vector<DoubleDouble> compute_double_double_sums(ColumnSpan columns, const Frame& frame, Column weights,
                                                     bool drop_signs, RowRange rows, int n_threads) {
  const LeastSquaresKernels& kernels = least_squares_kernels();
  const Index m = std::ssize(columns);
  return reduce_panels<DoubleDouble>(
      rows, get_sums_size(m), 2 * m + 1 + scratch_columns + (double_double_scratch_per_column * m / panel_pitch + 1),
      n_threads,
      [&](RowRange chunk, double* panel, DoubleDouble* sums) {
        double* w = panel + 2 * m * panel_pitch;
        pack_in_frame(columns, weights, frame.weight_scale, chunk, panel, w);
        if (drop_signs) std::transform(w, w + chunk.count, w, [](double value) { return std::abs(value); });
        kernels.split_panel(panel, m, frame.shift.data(), frame.scale.data(), w, chunk.count);
        kernels.accumulate(panel, m, w, chunk.count, w + panel_pitch, sums);
      },
      [](DoubleDouble a, DoubleDouble b) { return a + b; });
}

void compute_gram(const Columns& table, Column weights, int n_threads, double* out) {
  const Index m = table.n_columns();
  const auto sums = compute_gram_sums(table.columns, nullptr, {&weights, 1}, {nullptr, 0, table.n_rows}, n_threads);
  for (Index i = 0; i < m; ++i) {
    for (Index j = 0; j < m; ++j) out[i * m + j] = sums[std::min(i, j) * m + std::max(i, j)];
  }
}

}  // namespace steelyard
