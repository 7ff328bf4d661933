// Weighted histograms of every column of a table, in one pass.
#pragma once

#include <optional>
#include <span>
#include <vector>

#include "core/columns.hpp"

namespace steelyard {

inline constexpr Index max_bins = 4'000'000;  // a group of columns' slots must have 31-bit offsets

// Fills `out`, of shape (weights, 2, columns, width): the sums of weights, then of their squares. A column's entries
// are its underflow, its bins, zeros, and at the last two indices its overflow and its missing values. Each column has
// increasing edges for 1 to width - 3 bins. An absent weight column means unit weights.
void fill_histograms(const Columns& table, const std::vector<std::span<const double>>& edges,
                     const std::vector<std::optional<Column>>& weights, Index width, double* out, int n_threads);

// Fills `out`, of shape (columns, 2), with the minimum and maximum finite values, or with (inf, -inf).
void compute_finite_ranges(const Columns& table, double* out, int n_threads);

}  // namespace steelyard
