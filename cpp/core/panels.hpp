// Sums over a table's rows, a panel at a time. simd/gram.hpp describes a panel.
#pragma once

#include <memory>
#include <span>
#include <vector>

#include "core/parallel.hpp"
#include "simd/gram.hpp"

namespace steelyard {

using ColumnSpan = std::span<const Column>;

inline constexpr Index cached_doubles = Index{1} << 18;

// Fills a panel with column c minus shift[c]. A null `shift` is zero.
inline void pack_panel(ColumnSpan columns, const double* shift, RowRange rows, double* panel) {
  column_kernels().load_shifted(columns.data(), std::ssize(columns), shift, rows, panel, panel_pitch);
  for (Index row = rows.count; row % 8; ++row) {
    for (Index c = 0; c < std::ssize(columns); ++c) panel[c * panel_pitch + row] = 0;
  }
}

// One panel buffer per thread.
class Panels {
 public:
  Panels(Index n_columns, int n_threads) : size_(n_columns * panel_pitch), lines_(new Line[size_ / 8 * n_threads]) {}
  double* get_buffer(int thread) const { return reinterpret_cast<double*>(lines_.get()) + size_ * thread; }

 private:
  struct alignas(64) Line {
    double values[8];
  };
  Index size_;
  std::unique_ptr<Line[]> lines_;
};

// Calls visit(rows, panel, partial) for each panel of rows, and merges the blocks' partial results in order. Blocks run
// in waves, so few partial results exist at once; the waves' size does not affect the total.
template <class Number, class Visit, class Merge>
std::vector<Number> reduce_panels(RowRange rows, Index size, Index panel_columns, int n_threads, Visit visit,
                                  Merge merge) {
  constexpr Index max_partial_elements = Index{1} << 27;
  // Partial results that exceed the cache are slow to clear and merge, so their blocks are longer.
  const Blocks blocks = Blocks::with_max_count(128, rows.count, (size > cached_doubles ? 4 : 2) * panel_rows);
  const Blocks segments{size, Index{1} << 14};
  const Index pitch = size + 8;  // prevents false sharing
  const Index preferred_wave = n_threads == 1 ? 1 : std::max<Index>(1, cached_doubles / pitch / n_threads) * n_threads;
  const Index wave = std::max<Index>(1, std::min({preferred_wave, max_partial_elements / pitch, blocks.count()}));
  const int team_size = static_cast<int>(std::min<Index>(n_threads, wave));
  const Panels panels(panel_columns, team_size);
  const std::unique_ptr<Number[]> partials(new Number[wave * pitch]);
  std::vector<Number> total(size);
  for (Index start = 0; start < blocks.count(); start += wave) {
    const Index n_tasks = std::min(wave, blocks.count() - start);
    parallel_for(n_tasks, team_size, [&](Index task, int thread) {
      Number* partial = &partials[task * pitch];
      std::fill_n(partial, size, Number{});
      const Index first = rows.first + blocks.first(start + task), end = first + blocks.length(start + task);
      for (Index row = first; row < end; row += panel_rows) {
        visit(RowRange{rows.row_indices, row, std::min(panel_rows, end - row)}, panels.get_buffer(thread), partial);
      }
    });
    parallel_for(segments.count(), team_size, [&](Index segment, int) {
      const Index first = segments.first(segment);
      Number* const sums = &total[first];
      for (Index task = 0; task < n_tasks; ++task) {
        std::transform(sums, sums + segments.length(segment), &partials[task * pitch + first], sums, merge);
      }
    });
  }
  return total;
}

}  // namespace steelyard
