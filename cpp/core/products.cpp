#include "core/products.hpp"

#include <algorithm>
#include <numeric>

#include "core/parallel.hpp"
#include "core/step.hpp"

namespace steelyard {
namespace {

constexpr Index tile_rows = product_tile_rows;
constexpr Index max_column_splits = 4;

// Evaluates the terms [first_term, end_term) on a tile of rows. Each of their factors is looked up once.
class TileEvaluator {
 public:
  TileEvaluator(const ProductTerms& terms, BinnedRows rows, Index first_term, Index end_term)
      : terms_(terms), rows_(rows), factor_values_(terms.columns.size() * tile_rows), is_used_(terms.columns.size()) {
    for (Index i = first_term * terms.degree; i < end_term * terms.degree; ++i) {
      if (terms.factors[i] >= 0) is_used_[terms.factors[i]] = true;
    }
  }

  // Calls visit(first row, row count) for each tile of the rows [first, first + count), with that tile loaded.
  template <class Visit>
  void for_each_tile(Index first, Index count, Visit visit) {
    for (Index row = first; row < first + count; row += tile_rows) {
      const Index n_rows = std::min(tile_rows, first + count - row);
      for (Index factor = 0; factor < std::ssize(is_used_); ++factor) {
        if (!is_used_[factor]) continue;
        kernels_.look_up(&terms_.tables[factor * n_codes], rows_.codes + terms_.columns[factor] * rows_.pitch + row,
                         n_rows, &factor_values_[factor * tile_rows]);
      }
      visit(row, n_rows);
    }
  }

  // Writes a full tile. Past the last row of a short one, the values are those of earlier rows, or 0.
  void compute_term(Index term, float* out) const {
    kernels_.multiply_tiles(factor_values_.data(), terms_.factors.data() + term * terms_.degree, terms_.degree, out);
  }

 private:
  const ProductKernels& kernels_ = product_kernels();
  const ProductTerms& terms_;
  BinnedRows rows_;
  Aligned<float> factor_values_;
  std::vector<char> is_used_;
};

struct alignas(64) Tile {
  float values[tile_rows] = {};

  Tile() = default;
  Tile(const float* from, Index count) { std::copy_n(from, count, values); }
};

// Returns the (columns, n_codes, group_terms) sums of weight * value^power, for the group that starts at `first_term`.
Aligned<float> compute_bin_sums(const ProductTerms& terms, Index first_term, BinnedRows rows,
                                std::span<const ScannedColumn> columns, std::span<const float> weights, int power) {
  const Blocks blocks{std::ssize(weights), 16 * tile_rows};  // long enough to amortize loading each column's sums
  const Index end_term = std::min(terms.n_terms, first_term + group_terms);
  TileEvaluator evaluator(terms, rows, first_term, end_term);
  Aligned<float> by_term(group_terms * tile_rows), by_row(blocks.size * group_terms);
  Aligned<float> sums(columns.size() * n_codes * group_terms);
  for (Index block = 0; block < blocks.count(); ++block) {
    const Index first = blocks.first(block);
    evaluator.for_each_tile(first, blocks.length(block), [&](Index row, Index count) {
      for (Index term = first_term; term < end_term; ++term) {
        evaluator.compute_term(term, &by_term[(term - first_term) * tile_rows]);
      }
      product_kernels().transpose_group(by_term.data(), Tile(&weights[row], count).values, power,
                                        &by_row[(row - first) * group_terms]);
    });
    for (Index i = 0; i < std::ssize(columns); ++i) {
      product_kernels().accumulate_bins(by_row.data(), rows.codes + columns[i].column * rows.pitch + first,
                                        blocks.length(block), &sums[i * n_codes * group_terms]);
    }
  }
  return sums;
}

// Returns the functions to project out of the group that starts at `first_term`, as rows of `group_terms` indices.
std::vector<std::int32_t> pack_projected(const ScannedColumn& column, Index first_term) {
  std::vector<std::int32_t> packed(group_terms, -1);
  for (Index term = first_term; term < std::min(std::ssize(column.projected), first_term + group_terms); ++term) {
    const std::vector<std::int32_t>& functions = column.projected[term];
    packed.resize(std::max<Index>(std::ssize(packed), std::ssize(functions) * group_terms), -1);
    for (Index k = 0; k < std::ssize(functions); ++k) packed[k * group_terms + term - first_term] = functions[k];
  }
  return packed;
}

}  // namespace

void compute_term_values(const ProductTerms& terms, BinnedRows rows, const float* scale, float* out, Index pitch) {
  TileEvaluator evaluator(terms, rows, 0, terms.n_terms);
  Tile tile;
  evaluator.for_each_tile(0, rows.n_rows, [&](Index row, Index count) {
    for (Index term = 0; term < terms.n_terms; ++term) {
      evaluator.compute_term(term, tile.values);
      std::transform(tile.values, tile.values + count, scale + row, out + term * pitch + row, std::multiplies());
    }
  });
}

void combine_terms(const ProductTerms& terms, BinnedRows rows, const float* coefficients, float* out, int n_threads) {
  const Blocks blocks = Blocks::with_max_count(64, rows.n_rows, 16 * tile_rows);
  parallel_for(blocks.count(), n_threads, [&](Index block, int) {
    TileEvaluator evaluator(terms, rows, 0, terms.n_terms);
    evaluator.for_each_tile(blocks.first(block), blocks.length(block), [&](Index row, Index count) {
      Tile tile, total;
      for (Index term = 0; term < terms.n_terms; ++term) {
        evaluator.compute_term(term, tile.values);
        product_kernels().add_scaled(tile.values, coefficients[term], total.values);
      }
      std::copy_n(total.values, count, out + row);
    });
  });
}

void score_extensions(const ProductTerms& terms, BinnedRows rows, std::span<const ScannedColumn> columns,
                      std::span<const float> gradient, std::span<const float> curvature, ScoreRidge ridge,
                      std::int32_t* best, float* chi_squares, int n_threads) {
  // A task is one group on some of the columns. No sum spans two columns, so their split may follow `n_threads`: each
  // thread gets the same number of tasks, unless that would repeat the evaluation of the terms too often.
  const Index n_groups = Blocks{terms.n_terms, group_terms}.count(), pitch = n_groups * group_terms;
  const Index n_splits = std::min<Index>(n_threads / std::gcd<Index>(n_groups, n_threads), max_column_splits);
  const Blocks splits = Blocks::with_max_count(n_splits, std::ssize(columns), 1);
  parallel_for(n_groups * splits.count(), n_threads, [&](Index task, int) {
    const Index first_term = task / splits.count() * group_terms, split = task % splits.count();
    const auto subset = columns.subspan(splits.first(split), splits.length(split));
    const Aligned<float> first = compute_bin_sums(terms, first_term, rows, subset, gradient, 1);
    const Aligned<float> second = compute_bin_sums(terms, first_term, rows, subset, curvature, 2);
    Aligned<float> scratch;
    for (Index i = 0; i < std::ssize(subset); ++i) {
      const ColumnFunctions& functions = subset[i].functions;
      const std::vector<std::int32_t> projected = pack_projected(subset[i], first_term);
      const Index n_projected = std::ssize(projected) / group_terms, sums_offset = i * n_codes * group_terms;
      const Index scratch_size = (n_codes + (3 + n_projected) * (functions.n_functions + 1)) * group_terms;
      scratch.resize(std::max<Index>(std::ssize(scratch), scratch_size));
      const Index offset = (splits.first(split) + i) * functions.n_ranges * pitch + first_term;
      product_kernels().score_functions(functions, &first[sums_offset], &second[sums_offset], projected.data(),
                                        n_projected, ridge, scratch.data(), pitch, best + offset, chi_squares + offset);
    }
  });
}

}  // namespace steelyard
