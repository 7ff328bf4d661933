#include "core/boxes.hpp"

#include <algorithm>
#include <cmath>
#include <stdexcept>
#include <utility>

namespace steelyard {
namespace {

constexpr double min_effective_rows = 5;  // effective rows needed to estimate the weight of one row
constexpr double padding_rows = 10;       // added to both fractions, so that an empty box has a finite ratio
constexpr double tolerance = 1e-9;        // bounds the rounding error of differences of cumulative fractions

BoxSums operator+(const BoxSums& a, const BoxSums& b) {
  return {a.source + b.source, a.source_squares + b.source_squares, a.target + b.target,
          a.target_squares + b.target_squares};
}

BoxSums operator-(const BoxSums& a, const BoxSums& b) {
  return {a.source - b.source, a.source_squares - b.source_squares, a.target - b.target,
          a.target_squares - b.target_squares};
}

double estimate_row_weight(double sum, double squares, double max_weight) {
  return sum > tolerance && squares > 0 && sum * sum > min_effective_rows * squares ? squares / sum : max_weight;
}

using Range = std::pair<Index, Index>;

// Lists the candidate ranges. Narrow ranges come first, and therefore win ties.
std::vector<Range> list_ranges(const BinnedColumn& column, Index resolution) {
  std::vector<Range> ranges;
  for (Index bin = column.n_ordered; bin < column.n_bins; ++bin) ranges.emplace_back(bin, bin + 1);
  for (Index width = 1; width <= column.n_ordered; width += std::max<Index>(1, width / resolution)) {
    const Index last = column.n_ordered - width, step = std::max<Index>(1, width / resolution);
    for (Index first = 0; first < last; first += step) ranges.emplace_back(first, first + width);
    ranges.emplace_back(last, column.n_ordered);
  }
  return ranges;
}

// Returns a summed-area table with row stride `other.n_bins + 1`. Entry (i, j) sums the bins below i and below j.
std::vector<BoxSums> compute_cumulative_sums(const BinnedColumn& column, const BinnedColumn& other,
                                             const BoxSearch& search) {
  const Index stride = other.n_bins + 1;
  std::vector<BoxSums> sums((column.n_bins + 1) * stride);
  for (const Index row : search.rows) {
    const Index i = column.codes[row], j = other.codes ? other.codes[row] : 0;
    if (i >= column.n_bins || j >= other.n_bins) throw std::invalid_argument("a code exceeds its variable's bin count");
    BoxSums& cell = sums[(i + 1) * stride + j + 1];
    const double w = search.weight[row];
    cell = cell + (row < search.n_source ? BoxSums{w, w * w, 0, 0} : BoxSums{0, 0, w, w * w});
  }
  for (Index i = 1; i <= column.n_bins; ++i) {
    BoxSums row_sum{};
    for (Index j = 1; j < stride; ++j) {
      row_sum = row_sum + sums[i * stride + j];
      sums[i * stride + j] = row_sum + sums[(i - 1) * stride + j];
    }
  }
  return sums;
}

}  // namespace

double compute_box_z_score(const BoxSums& box, const WeightStatistics& samples) {
  const double difference = box.target - box.source, p = std::clamp((box.target + box.source) / 2, 0.0, 1.0);
  const double source_row_weight = estimate_row_weight(box.source, box.source_squares, samples.source_max_weight);
  const double target_row_weight = estimate_row_weight(box.target, box.target_squares, samples.target_max_weight);
  const double inside = box.source_squares + box.target_squares;
  const double outside = std::max(0.0, samples.source_squares + samples.target_squares - inside);
  const double variance =
      (1 - p) * (1 - p) * (inside + std::max(0.0, difference * (source_row_weight - target_row_weight))) +
      p * p * outside;
  return variance > 0 ? difference / std::sqrt(variance) : 0;
}

double score_box(const BoxSums& box, const WeightStatistics& samples, double penalty) {
  const double padding = padding_rows * std::max(samples.source_squares, samples.target_squares);
  const auto [low, high] = std::minmax(box.source, box.target);
  const double z_score = compute_box_z_score(box, samples);
  return (z_score * z_score - penalty) * std::sqrt((std::max(high, 0.0) + padding) / (std::max(low, 0.0) + padding));
}

Box find_best_box(const BinnedColumn& column, const BinnedColumn* second_column, const BoxSearch& search) {
  const BinnedColumn other = second_column ? *second_column : BinnedColumn{nullptr, 1, 0};
  const std::vector<BoxSums> sums = compute_cumulative_sums(column, other, search);
  const std::vector<Range> other_ranges = list_ranges(other, search.resolution);
  const Index stride = other.n_bins + 1;
  std::vector<BoxSums> strip(stride);
  Box best{};
  for (const auto& [first, stop] : list_ranges(column, search.resolution)) {
    for (Index j = 0; j < stride; ++j) strip[j] = sums[stop * stride + j] - sums[first * stride + j];
    for (const auto& [other_first, other_stop] : other_ranges) {
      const BoxSums box = strip[other_stop] - strip[other_first];
      const double difference = box.target - box.source, outside = 1 - (box.target + box.source) / 2;
      // Most boxes are rejected by a lower bound on their variance, which needs no division.
      const double min_variance = outside * outside * (box.source_squares + box.target_squares);
      if (difference * difference <= search.penalty * min_variance || std::abs(difference) < tolerance ||
          outside < 0.5 - tolerance)
        continue;
      const double score = score_box(box, search.samples, search.penalty);
      if (score > best.score * (1 + tolerance)) {
        best = {score, static_cast<double>(first), static_cast<double>(stop), static_cast<double>(other_first),
                static_cast<double>(other_stop)};
      }
    }
  }
  return best;
}

}  // namespace steelyard
