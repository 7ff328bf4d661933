// With weights normalized to sum to 1, the difference between two cumulative distributions at x is, under the null,
// sum_i w_i (1[x_i <= x] - F(x)) over both samples. Summed by bin, its terms are normal with variance sum w^2, however
// the weights depend on x. Drawing one multiplier per bin gives the distribution of the maximum difference.
#include "core/closure_bootstrap.hpp"

#include <algorithm>
#include <cmath>

namespace steelyard {
namespace {

// A random walk's maximum is below that of its continuous limit by this many step widths (Siegmund).
constexpr double overshoot = 0.5826;
// Any two neighboring steps exceed this fraction, so there are fewer than max_bridge_steps.
constexpr double max_step_fraction = 2.0 / (max_bridge_steps - 4);
constexpr double min_tail_fraction = 0.02;

struct Steps {
  std::vector<float> step_std, cdf, correction;  // in units of `unit`
  double unit = 0;
  double peak_variance = 0;  // of the bridge, over its steps
};

Steps merge_into_steps(const Buckets& buckets, Index k) {
  Sums source{}, target{};
  double n_rows = 0;
  for (Index b = 0; b < buckets.size(); ++b) {
    source.weight += buckets.source.sums(b, k).weight;
    source.square += buckets.source.sums(b, k).square;
    target.weight += buckets.target.sums(b, 0).weight;
    target.square += buckets.target.sums(b, 0).square;
    n_rows += buckets.count(b);
  }
  const double source_variance = source.square / (source.weight * source.weight);
  const double target_variance = target.square / (target.weight * target.weight);
  const double total = source_variance + target_variance;
  // F is estimated from both samples, each in proportion to its precision.
  const double source_to_cdf = target_variance / total / source.weight;
  const double target_to_cdf = source_variance / total / target.weight;
  const double source_to_variance = source_variance / total / source.square;
  const double target_to_variance = target_variance / total / target.square;

  Steps steps;
  for (auto* values : {&steps.step_std, &steps.cdf, &steps.correction}) values->reserve(max_bridge_steps);
  steps.unit = std::sqrt(total);
  double cdf = 0, cumulative_variance = 0, variance = 0, fourth_moment = 0, size = 0;
  const auto close_step = [&] {
    cumulative_variance += variance;
    // The rows inside a step form finer steps, whose variance is about `fourth_moment` / variance.
    const double finest = variance > 0 ? std::sqrt(fourth_moment / variance) : 0;
    steps.step_std.push_back(static_cast<float>(std::sqrt(variance)));
    steps.cdf.push_back(static_cast<float>(cdf));
    steps.correction.push_back(static_cast<float>(overshoot * (std::sqrt(variance) - finest)));
    steps.peak_variance = std::max(steps.peak_variance,
                                   (1 - cdf) * (1 - cdf) * cumulative_variance + cdf * cdf * (1 - cumulative_variance));
    variance = fourth_moment = size = 0;
  };
  for (Index b = 0; b < buckets.size(); ++b) {
    if (buckets.count(b) == 0) continue;
    const Sums &s = buckets.source.sums(b, k), &t = buckets.target.sums(b, 0);
    const double added = s.square * source_to_variance + t.square * target_to_variance;
    const double added_size = (added + buckets.count(b) / n_rows) / 2;
    if (size > 0 && size + added_size > max_step_fraction) close_step();
    cdf += s.weight * source_to_cdf + t.weight * target_to_cdf;
    variance += added;
    fourth_moment += added * added / (buckets.has_distinct_values(b) ? buckets.count(b) : 1);
    size += added_size;
  }
  close_step();
  return steps;
}

}  // namespace

double compute_ks_p_value(const Buckets& buckets, Index k, double distance, const Multipliers& multipliers) {
  if (distance == 0) return 1;
  const Steps steps = merge_into_steps(buckets, k);
  const double observed = distance / steps.unit;
  if (!std::isfinite(observed) || std::ssize(steps.step_std) > max_bridge_steps) return std::nan("");

  std::vector<float> maxima(multipliers.n_groups * replicates_per_group);
  const Bridge bridge{steps.step_std.data(), steps.cdf.data(), steps.correction.data(), std::ssize(steps.step_std)};
  closure_kernels().compute_bridge_maxima(bridge, multipliers.values, multipliers.n_groups, maxima.data());
  const auto get_tail_fraction = [&](double level) {
    const int count = closure_kernels().count_at_least(maxima.data(), std::ssize(maxima), static_cast<float>(level));
    return count / static_cast<double>(maxima.size());
  };

  // Too few replicates lie beyond `anchor`. There the maximum of a Gaussian process whose peak variance is s^2 has the
  // tail exp(-d^2 / 2 s^2).
  const double peak = std::sqrt(steps.peak_variance);
  double anchor = 3.4 * peak;
  while (anchor > 0 && get_tail_fraction(anchor) < min_tail_fraction) anchor -= 0.1 * peak;
  if (observed <= anchor) return get_tail_fraction(observed);
  return get_tail_fraction(anchor) * std::exp((anchor * anchor - observed * observed) / (2 * steps.peak_variance));
}

}  // namespace steelyard
