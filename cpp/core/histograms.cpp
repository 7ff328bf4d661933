#include "core/histograms.hpp"

#include <cmath>
#include <limits>
#include <numeric>

#include "core/parallel.hpp"
#include "core/reader.hpp"
#include "core/search.hpp"
#include "simd/histograms.hpp"

namespace steelyard {
namespace {

constexpr Index copied_rows = 128;  // a copied tile of many columns needs more cache, so it has fewer rows
constexpr Index group_size = 16;    // columns whose values and bins share the L1 cache
constexpr double infinity = std::numeric_limits<double>::infinity();

// Returns the step if `edges` equal those of numpy.linspace, and otherwise 0.
double find_regular_step(std::span<const double> edges) {
  const Index n_bins = std::ssize(edges) - 1;
  const double low = edges.front(), step = (edges.back() - low) / static_cast<double>(n_bins);
  // Where a bin is only a few ulp wide, arithmetic cannot find the nearest edge.
  if (!std::isnormal(step) || step < 1e-14 * std::max(std::abs(low), std::abs(edges.back()))) return 0;
  for (Index i = 1; i < n_bins; ++i) {
    if (edges[i] != static_cast<double>(i) * step + low) return 0;
  }
  return step;
}

// The storage that a `BinAxis` with irregular edges points to.
struct SearchTables {
  SortedCuts lower_edges;
  Aligned<double> slot_by_path;
};

BinAxis make_axis(std::span<const double> edges, std::optional<SearchTables>& tables) {
  const Index n_bins = std::ssize(edges) - 1;
  const double step = find_regular_step(edges);
  if (step > 0) return {n_bins, edges.front(), edges.back(), step, 1 / step, {}, nullptr};
  std::vector<double> slots(edges.size());
  std::iota(slots.begin(), slots.end(), 0.0);
  tables = SearchTables{SortedCuts(edges.first(n_bins)), {}};
  tables->slot_by_path = tables->lower_edges.reorder_by_path(slots);
  return {n_bins, edges.front(), edges.back(), 0, 0, tables->lower_edges.search(), tables->slot_by_path.data()};
}

// A few rows of a group of columns, as contiguous doubles.
struct Tile {
  Index first_row, n_rows, first_column, n_columns;
  const double* values[group_size];
  PrefetchRange upcoming;  // the part of the next rows that this tile prefetches
};

// Calls visit(tile) on each tile of a block, finishing all columns of one row range before the next.
template <class Visit>
void for_each_tile(const Columns& table, const Blocks& blocks, Index block, Visit&& visit) {
  const Index n_columns = table.n_columns(), end = blocks.first(block) + blocks.length(block);
  if (n_columns == 0) return;
  const Column& first_source = table.columns.front();
  const Index span = table.columns.back().data - first_source.data;
  const bool is_row_major = span > 0 && span < first_source.stride && first_source.stride <= 16 * n_columns;
  const Index bytes_per_column = first_source.stride / n_columns;
  const bool is_long = n_columns * histogram_rows <= group_size * copied_rows ||
                       (n_columns <= group_size && std::all_of(table.columns.begin(), table.columns.end(), is_dense));
  const Index n_rows = is_long ? histogram_rows : copied_rows, pitch = n_rows + 16;
  alignas(64) double buffer[group_size * (copied_rows + 16)];
  std::uintptr_t starts[group_size];
  for (Index row = blocks.first(block); row < end; row += n_rows) {
    for (Index first = 0; first < n_columns; first += group_size) {
      const Column* const columns = &table.columns[first];
      Tile tile{row,   std::min(n_rows, end - row),
                first, std::min(group_size, n_columns - first),
                {},    {starts, is_row_major ? bytes_per_column : first_source.stride}};
      const bool in_place = std::all_of(columns, columns + tile.n_columns, is_dense);
      if (!in_place) column_kernels().load_doubles(columns, tile.n_columns, row, tile.n_rows, buffer, pitch);
      for (Index c = 0; c < tile.n_columns; ++c) {
        tile.values[c] = in_place ? reinterpret_cast<const double*>(columns[c].data) + row : buffer + c * pitch;
        const Column& column = is_row_major ? first_source : columns[c];
        starts[c] = reinterpret_cast<std::uintptr_t>(column.data) + (row + n_rows) * column.stride +
                    (is_row_major ? (first + c) * n_rows * bytes_per_column : 0);
      }
      visit(tile);
    }
  }
}

}  // namespace

void fill_histograms(const Columns& table, const std::vector<std::span<const double>>& edges,
                     const std::vector<std::optional<Column>>& weights, Index width, double* out, int n_threads) {
  const HistogramKernels& kernels = histogram_kernels();
  const Index n_columns = table.n_columns(), n_weights = std::ssize(weights);
  std::vector<std::optional<SearchTables>> tables(n_columns);
  std::vector<BinAxis> axes(n_columns);
  for (Index c = 0; c < n_columns; ++c) axes[c] = make_axis(edges[c], tables[c]);

  // A block has many more rows than bins, which bounds the time and memory that partial sums take.
  const Blocks blocks = Blocks::with_max_count(64, table.n_rows, std::max<Index>(16, width / 8) * copied_rows);
  const Index n_slots = n_columns * width + 8;  // the padding prevents false sharing between blocks
  std::vector<BinSums> partial(blocks.count() * n_weights * n_slots);

  parallel_for(blocks.count(), n_threads, [&](Index block, int) {
    alignas(64) std::uint32_t slots[group_size * histogram_pitch];
    alignas(64) BinSums rows[histogram_pitch], ones[histogram_rows];
    alignas(64) double buffer[histogram_rows];
    std::fill_n(ones, histogram_rows, BinSums{1, 1});
    for_each_tile(table, blocks, block, [&](const Tile& tile) {
      const Index n = tile.n_rows;
      for (Index c = 0; c < tile.n_columns; ++c) {
        kernels.find_slots(axes[tile.first_column + c], tile.values[c], n, c * width, slots + c * histogram_pitch);
      }
      for (Index w = 0; w < n_weights; ++w) {
        if (weights[w]) kernels.square_weights(read_doubles(*weights[w], tile.first_row, n, buffer), n, rows);
        BinSums* const sums = &partial[(block * n_weights + w) * n_slots + tile.first_column * width];
        kernels.add_to_bins(slots, tile.n_columns, weights[w] ? rows : ones, n, sums, tile.upcoming);
      }
    });
  });

  std::fill_n(out, n_weights * 2 * n_columns * width, 0.0);
  for (Index part = 0; part < blocks.count() * n_weights; ++part) {
    for (Index c = 0; c < n_columns; ++c) {
      const BinSums* const sums = &partial[part * n_slots + c * width];
      double* const values = out + (part % n_weights * 2 * n_columns + c) * width;
      const Index n_bins = axes[c].n_bins;
      for (Index slot = 0; slot < n_bins + 3; ++slot) {
        const Index index = slot <= n_bins ? slot : slot + width - n_bins - 3;
        values[index] += sums[slot].weights;
        values[index + n_columns * width] += sums[slot].squares;
      }
    }
  }
}

void compute_finite_ranges(const Columns& table, double* out, int n_threads) {
  const HistogramKernels& kernels = histogram_kernels();
  const Index n_columns = table.n_columns();
  for (Index c = 0; c < n_columns; ++c) out[2 * c] = infinity, out[2 * c + 1] = -infinity;
  const Blocks blocks = Blocks::with_max_count(64, table.n_rows, 16 * copied_rows);
  std::vector<std::vector<double>> partial(blocks.count());
  parallel_for(blocks.count(), n_threads, [&](Index block, int) {
    std::vector<double> ranges(out, out + 2 * n_columns);
    for_each_tile(table, blocks, block, [&](const Tile& tile) {
      for (Index c = 0; c < tile.n_columns; ++c) {
        kernels.widen_range(tile.values[c], tile.n_rows, &ranges[2 * (tile.first_column + c)],
                            {tile.upcoming.start + c, tile.upcoming.step});
      }
    });
    partial[block] = std::move(ranges);
  });
  for (const auto& ranges : partial) {
    for (Index i = 0; i < 2 * n_columns; i += 2) {
      out[i] = std::min(out[i], ranges[i]);
      out[i + 1] = std::max(out[i + 1], ranges[i + 1]);
    }
  }
}

}  // namespace steelyard
