// Packs oblivious trees into the layout of simd/oblivious.hpp, and runs them.
#include "simd/oblivious.hpp"

#include <algorithm>
#include <cmath>
#include <memory>
#include <string>

#include "core/search.hpp"
#include "core/steps.hpp"

namespace steelyard {
namespace {

// A bin must fit in a byte, and a sum of leaves and a column's offset in 32 bits.
constexpr std::size_t max_thresholds = 255;
constexpr Index max_count = Index{1} << 23;

struct PackedForest {
  std::vector<SortedCuts> cuts;  // by input
  std::vector<int> nan_bins;
  std::vector<ObliviousTree> trees;
};

// Returns the sorted distinct thresholds of each input.
std::vector<std::vector<double>> collect_thresholds(IndexSpan column, DoubleSpan threshold, Index n_inputs) {
  std::vector<std::vector<double>> by_input(n_inputs);
  for (std::size_t s = 0; s < column.size(); ++s) {
    require(column[s] >= 0 && column[s] < n_inputs, "an oblivious tree's column is out of range");
    require(!std::isnan(threshold[s]), "an oblivious tree's threshold must not be NaN");
    by_input[column[s]].push_back(threshold[s]);
  }
  for (std::vector<double>& sorted : by_input) {
    std::ranges::sort(sorted);
    sorted.erase(std::unique(sorted.begin(), sorted.end()), sorted.end());
    if (sorted.size() > max_thresholds) {
      throw std::invalid_argument("an oblivious forest may have at most " + std::to_string(max_thresholds) +
                                  " distinct thresholds per column, got " + std::to_string(sorted.size()));
    }
  }
  return by_input;
}

}  // namespace

Step make_oblivious_step(IndexSpan column, DoubleSpan threshold, std::span<const std::int8_t> leaves, int depth,
                         Index n_inputs) {
  require(depth >= 1 && depth <= max_oblivious_depth, "an oblivious tree's depth must be from 1 to 6");
  const Index n_trees = std::ssize(leaves) >> depth;
  require(std::ssize(leaves) == n_trees << depth && std::ssize(column) == n_trees * depth &&
              threshold.size() == column.size(),
          "an oblivious forest must have arrays of matching shapes");
  require(n_trees < max_count && n_inputs < max_count, "an oblivious forest has too many trees or columns");
  const auto thresholds = collect_thresholds(column, threshold, n_inputs);
  const auto forest = std::make_shared<PackedForest>();
  for (std::vector<double> cuts : thresholds) {
    // x > threshold is x >= the next float, and nothing is above infinity.
    for (double& cut : cuts) cut = cut == INFINITY ? NAN : std::nextafter(cut, INFINITY);
    forest->cuts.emplace_back(cuts);
    forest->nan_bins.push_back(static_cast<int>(cuts.size()));
  }
  for (Index t = 0; t < n_trees; ++t) {
    ObliviousTree& tree = forest->trees.emplace_back();
    std::ranges::transform(leaves.subspan(t << depth, 1 << depth), tree.leaves,
                           [](std::int8_t leaf) { return static_cast<std::uint8_t>(leaf + byte_bias); });
    for (int level = 0; level < depth; ++level) {
      const Index split = t * depth + level;
      const std::vector<double>& sorted = thresholds[column[split]];
      const Index rank = std::ranges::lower_bound(sorted, threshold[split]) - sorted.begin();
      tree.offset[level] = static_cast<std::uint32_t>(column[split] * model_block_rows);
      tree.last_bin[level] = static_cast<std::int8_t>(rank - byte_bias);
    }
  }
  const auto run = [=](const double* const* inputs, Index n_rows, double* out, std::byte* scratch) {
    const ObliviousKernels& kernels = oblivious_kernels();
    auto* const bins = reinterpret_cast<std::int8_t*>(scratch);
    for (Index c = 0; c < n_inputs; ++c) {
      kernels.bin_column(forest->cuts[c].search(), forest->nan_bins[c], inputs[c], n_rows, bins + c * model_block_rows);
    }
    kernels.sum_trees(forest->trees.data(), n_trees, depth, bins, n_rows, out);
  };
  return {n_inputs, n_inputs * model_block_rows, 2.0 * n_inputs + 0.06 * n_trees, run};
}

}  // namespace steelyard
