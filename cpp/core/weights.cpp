#include "core/weights.hpp"

#include <cmath>
#include <limits>
#include <utility>

#include "core/parallel.hpp"
#include "core/reader.hpp"

namespace steelyard {
namespace {

constexpr Index rows_in_cache = 1024;

// Calls add(result, values, first_row, n_rows) on each chunk of each block, and returns the blocks' results in order.
template <class Result, class Add>
std::vector<Result> reduce_blocks(const Column& weights, Index n_rows, int n_threads, const Result& empty, Add&& add) {
  const Blocks blocks = Blocks::with_max_count(32, n_rows, 16 * rows_in_cache);
  std::vector<Result> results(blocks.count());
  parallel_for(blocks.count(), n_threads, [&](Index block, int) {
    alignas(64) double buffer[rows_in_cache];
    Result result = empty;
    const Index end = blocks.first(block) + blocks.length(block);
    for (Index row = blocks.first(block); row < end; row += rows_in_cache) {
      const Index n = std::min(rows_in_cache, end - row);
      add(result, read_doubles(weights, row, n, buffer), row, n);
    }
    results[block] = std::move(result);
  });
  return results;
}

// The caps from `low` to `high` all clip the same `count` weights, whose signs add up to `signs`.
struct CapRange {
  double low, high, count, signs;
  double sum, squares;  // of the other weights

  double compute_ess(double cap) const {
    const double total = sum + cap * signs;
    return total * total / (squares + cap * cap * count);
  }

  // The effective sample size is unimodal in the cap. With positive weights it lies at or below `low`.
  double find_best_cap() const {
    const double peak = squares * signs / (sum * count);
    const double cap = peak > low ? std::min(peak, high) : low;
    return cap > low && compute_ess(cap) > compute_ess(low) ? cap : low;
  }
};

}  // namespace

WeightSums summarize_weights(const Column& weights, Index n_rows, double scale, double limit, int n_threads) {
  constexpr double infinity = std::numeric_limits<double>::infinity();
  WeightSums total{0, 0, 0, infinity, -infinity, 0, 0};
  const auto add = [&](WeightSums& sums, const double* values, Index, Index n) {
    weight_kernels().summarize_weights(values, n, scale, limit, sums);
  };
  for (const WeightSums& part : reduce_blocks(weights, n_rows, n_threads, total, add)) {
    total.sum += part.sum;
    total.squares += part.squares;
    total.negative_sum += part.negative_sum;
    total.min = std::min(total.min, part.min);
    total.max = std::max(total.max, part.max);
    total.n_negative += part.n_negative;
    total.n_zero += part.n_zero;
  }
  return total;
}

ClippedTotals clip_weights(const Column& weights, Index n_rows, double cap, void* out, int n_threads) {
  ClippedTotals total{0, 0};
  const auto add = [&](ClippedTotals& removed, const double* values, Index row, Index n) {
    alignas(64) double clipped[rows_in_cache];
    weight_kernels().clip_weights(values, n, cap, weights.is_double ? static_cast<double*>(out) + row : clipped,
                                  removed);
    if (!weights.is_double) column_kernels().narrow_to_floats(clipped, n, static_cast<float*>(out) + row);
  };
  for (const ClippedTotals& part : reduce_blocks(weights, n_rows, n_threads, total, add)) {
    total.n_rows += part.n_rows;
    total.weight += part.weight;
  }
  return total;
}

std::vector<std::vector<double>> select_above(const Column& weights, Index n_rows, double threshold, int n_threads) {
  const auto add = [&](std::vector<double>& selected, const double* values, Index, Index n) {
    double buffer[rows_in_cache];
    selected.insert(selected.end(), buffer, buffer + weight_kernels().select_above(values, n, threshold, buffer));
  };
  return reduce_blocks(weights, n_rows, n_threads, std::vector<double>(), add);
}

CapSearch find_highest_cap(const Column& weights, Index n_rows, double threshold, std::span<const double> tail,
                           double min_ess, int n_threads) {
  if (tail.empty()) return {0, 0};
  const double unit = std::max(std::abs(tail[tail.size() / 2]), 1e-300),
               scale = 1 / unit;  // prevents overflow of the squares
  // The other weights are summed directly: subtracting the tail from the total would lose it to rounding.
  const WeightSums unclipped = summarize_weights(weights, n_rows, scale, threshold, n_threads);
  CapRange range{0,
                 scale * (threshold > 0 ? threshold : std::abs(tail[0])),
                 static_cast<double>(tail.size()),
                 0,
                 scale * unclipped.sum,
                 unclipped.squares};
  for (const double weight : tail) range.signs += weight > 0 ? 1 : -1;

  constexpr double tolerance = 1e-12;
  CapRange last{};
  double best_ess = 0;
  for (const double weight : tail) {
    const double scaled = scale * weight;
    range.low = std::exchange(range.high, std::abs(scaled));
    const double ess = range.compute_ess(range.find_best_cap());
    if (ess >= min_ess * (1 - tolerance)) last = range;
    best_ess = std::max(best_ess, ess);
    range.count -= 1;
    range.signs -= weight > 0 ? 1 : -1;
    range.sum += scaled;
    range.squares += scaled * scaled;
  }
  if (last.count == 0) return {0, best_ess};
  // Bisection on the logarithm returns the feasible end of the bracket, with a margin for rounding in a later sum of
  // the weights.
  double feasible = last.find_best_cap(), infeasible = last.high;
  for (double cap; cap = std::sqrt(feasible) * std::sqrt(infeasible), feasible < cap && cap < infeasible;) {
    (last.compute_ess(cap) >= min_ess * (1 + tolerance) ? feasible : infeasible) = cap;
  }
  return {feasible * unit, best_ess};
}

}  // namespace steelyard
