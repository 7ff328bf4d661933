#include "core/chi_square.hpp"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <sstream>
#include <stdexcept>
#include <utility>
#include <vector>

namespace steelyard {
namespace {

constexpr double min_expected_rows = 10 - 1e-6;   // the margin makes exactly 10 rows pass despite rounding
constexpr double mean_abs_normal = 0.7978845608;  // E|z| = sqrt(2 / pi)
constexpr double significant_z_score = 3;         // a larger difference is rarely noise, so it is not bias-corrected
// A bin's row weight is shrunk toward that of `neighbor_radius` bins on each side, with the strength of `prior_rows`.
constexpr double prior_rows = 30;
constexpr Index neighbor_radius = 3;

// A bin of a sample that is normalized to a sum of 1.
struct Bin {
  double fraction, variance;
  double content;     // at least one effective row, where signs cancel
  double row_weight;  // the variance per unit of content: the weight of one effective row
};

double sum_values(std::span<const double> values) { return std::accumulate(values.begin(), values.end(), 0.0); }

// Estimates each bin's row weight from the nearest non-empty bins, since a sparse bin's estimate is noisy.
void smooth_row_weights(std::span<Bin> bins) {
  std::vector<Index> filled;
  for (Index b = 0; b < std::ssize(bins); ++b) {
    if (bins[b].variance > 0) filled.push_back(b);
  }
  const Index n_filled = std::ssize(filled);
  for (Index k = 0; k < n_filled; ++k) {
    double variance = 0, content = 0;
    for (Index j = std::max<Index>(0, k - neighbor_radius); j < std::min(n_filled, k + neighbor_radius + 1); ++j) {
      variance += bins[filled[j]].variance;
      content += bins[filled[j]].content;
    }
    // Empty bins are interpolated linearly from the previous non-empty bin, and are constant at the ends.
    const Index last = k > 0 ? filled[k - 1] : -1, end = k + 1 < n_filled ? filled[k] + 1 : std::ssize(bins);
    const double local_weight = variance / content;
    const double slope = k > 0 ? (local_weight - bins[last].row_weight) / static_cast<double>(filled[k] - last) : 0;
    for (Index b = last + 1; b < end; ++b) {
      bins[b].row_weight = local_weight - slope * static_cast<double>(std::max<Index>(0, filled[k] - b));
    }
  }
}

std::vector<Bin> normalize_bins(const BinnedSample& sample, const char* role, bool ordered) {
  const double total = sum_values(sample.sums), squares = sum_values(sample.squares);
  if (!(total > 0 && squares > 0 && std::isfinite(squares))) {
    std::ostringstream message;
    message << "the " << role
            << " histogram must have a positive sum of weights and a finite, positive sum of squares, got " << total
            << " and " << squares;
    throw std::invalid_argument(message.str());
  }
  std::vector<Bin> bins(sample.sums.size());
  double all_content = 0;
  for (Index b = 0; b < std::ssize(bins); ++b) {
    const double fraction = sample.sums[b] / total, variance = sample.squares[b] / total / total;
    bins[b] = {fraction, variance, std::max(std::abs(fraction), std::sqrt(variance)), 0};
    all_content += bins[b].content;
  }
  for (Bin& bin : bins) bin.row_weight = squares / total / total / all_content;
  if (ordered) smooth_row_weights({bins.data(), bins.size() - 1});
  for (Bin& bin : bins) {
    const double typical = bin.row_weight, observed = bin.variance > 0 ? bin.variance / bin.content : typical;
    const double n_rows = bin.content / std::min(observed, typical);
    bin.row_weight = (n_rows * observed + prior_rows * typical) / (n_rows + prior_rows);
  }
  return bins;
}

// One or more merged bins, under the null hypothesis of equal shapes.
struct Group {
  double expected_rows = 0, difference = 0, shape = 0, variance = 0;

  void add(const Group& other) {
    expected_rows += other.expected_rows;
    difference += other.difference;
    shape += other.shape;
    variance += other.variance;
  }
};

// Merges bins until each group has `min_expected_rows`. The remainder is merged into the last complete group.
std::vector<Group> merge_sparse_bins(std::vector<Group> bins, bool ordered) {
  std::vector<Group> groups;
  if (!ordered) {
    // Sparse categories come first, in their original order. Sorting them by expected rows would break ties by how
    // their rows are split between the samples, and so merge categories whose differences have the same sign.
    const auto rank = [](const Group& bin) { return bin.expected_rows < min_expected_rows ? 0 : bin.expected_rows; };
    std::stable_sort(bins.begin(), bins.end(), [&](const Group& a, const Group& b) { return rank(a) < rank(b); });
  } else if (bins.back().expected_rows >= min_expected_rows) {  // the missing-value bin has no neighbor
    groups.push_back(bins.back());
    bins.pop_back();
  }
  Group pending;
  for (const Group& bin : bins) {
    pending.add(bin);
    if (pending.expected_rows >= min_expected_rows) groups.push_back(std::exchange(pending, {}));
  }
  if (!groups.empty()) groups.back().add(pending);
  return groups;
}

}  // namespace

ChiSquare compute_chi_square(const BinnedSample& source, const BinnedSample& target, bool ordered) {
  const std::vector<Bin> first = normalize_bins(source, "source", ordered),
                         second = normalize_bins(target, "target", ordered);
  std::vector<Group> bins(first.size());
  for (Index b = 0; b < std::ssize(bins); ++b) {
    const Bin &s = first[b], &t = second[b];
    // The common shape is the inverse-variance weighted mean of the two samples.
    const auto pool_values = [&](double a, double c) {
      return (a / s.row_weight + c / t.row_weight) / (1 / s.row_weight + 1 / t.row_weight);
    };
    const double expected = pool_values(s.content, t.content);
    bins[b] = {
        expected / std::max(s.row_weight, t.row_weight), s.fraction - t.fraction, pool_values(s.fraction, t.fraction),
        expected * ((source.include_variance ? s.row_weight : 0) + (target.include_variance ? t.row_weight : 0))};
  }
  const std::vector<Group> groups = merge_sparse_bins(std::move(bins), ordered);
  if (groups.size() < 2) return {0, 0, 0};

  // The relative normalization is fitted. That costs one degree of freedom even where weights vary from bin to bin.
  double projection = 0, norm = 0, statistic = 0, excess = 0;
  for (const Group& group : groups) {
    projection += group.shape * group.difference / group.variance;
    norm += group.shape * group.shape / group.variance;
  }
  for (const Group& group : groups) {
    const double residual = group.difference - group.shape * projection / norm;
    statistic += residual * residual / group.variance;
    const double size = std::abs(group.difference), error = std::sqrt(group.variance);
    excess += size > significant_z_score * error ? size : size - mean_abs_normal * error;
  }
  return {statistic, std::ssize(groups) - 1, std::max(excess / 2, 0.0)};
}

}  // namespace steelyard
