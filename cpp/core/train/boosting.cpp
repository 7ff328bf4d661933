#include "core/train/boosting.hpp"

#include <algorithm>
#include <array>
#include <cmath>
#include <numeric>
#include <span>

#include "core/parallel.hpp"

namespace steelyard {
namespace {

constexpr Index block_rows = 1 << 15;
using LeafSums = std::array<PackedDerivatives, 1 << max_tree_depth>;

}  // namespace

Booster::Booster(const BoostingRows& rows) : rows_(rows), derivatives_(rows.n_training), leaves_(rows.n_rows) {
  for (Index column = 0; column < rows.n_columns; ++column) {
    code_counts_.push_back(1 + std::ranges::max(std::span(get_codes(column), rows.n_rows)));
  }
  // A row's gradient is at most its weight, and its Hessian a quarter of that, so no sum exceeds 2^30 before rounding.
  const double total_weight = std::accumulate(rows.weight, rows.weight + rows.n_training, 1e-20);
  units_ = {static_cast<float>(total_weight * 0x1p-30), static_cast<float>(total_weight * 0x1p-32)};
}

void Booster::add_tree(const TreePlan& plan, const ObliviousTree& tree, int n_threads) {
  const BoostingKernels& kernels = boosting_kernels();
  const auto for_each_block = [&](Index n_rows, auto&& body) {
    const Blocks blocks{n_rows, block_rows};
    parallel_for(blocks.count(), n_threads, [&](Index block, int) { body(blocks.first(block), blocks.length(block)); });
  };
  for_each_block(rows_.n_training, [&](Index first, Index count) {
    kernels.pack_derivatives(rows_.logit + first, rows_.y + first, rows_.weight + first, count, units_,
                             &derivatives_[first]);
    std::fill_n(&leaves_[first], count, 0);
  });
  for (int level = 0; level < plan.depth; ++level) {
    choose_split(plan, level, tree, n_threads);
    kernels.apply_split(get_codes(tree.columns[level]), tree.thresholds[level], level, rows_.n_rows, leaves_.data());
  }
  fit_leaves(plan, tree.values, n_threads);
  for_each_block(rows_.n_rows, [&](Index first, Index count) {
    kernels.add_leaf_values(&leaves_[first], tree.values, count, rows_.logit + first);
  });
}

void Booster::choose_split(const TreePlan& plan, int level, const ObliviousTree& tree, int n_threads) const {
  const std::int32_t* const columns = plan.columns + level * plan.n_candidates;
  std::vector<float> scores(plan.n_candidates * max_tree_codes, -INFINITY);
  parallel_for(plan.n_candidates, n_threads, [&](Index index, int) {
    const SplitCandidate candidate{get_codes(columns[index]) + plan.first_row, code_counts_[columns[index]]};
    float* const candidate_scores = &scores[index * max_tree_codes];
    boosting_kernels().score_splits(candidate, &leaves_[plan.first_row], level, &derivatives_[plan.first_row],
                                    plan.n_split_rows, units_, plan.ridge, candidate_scores);
    candidate_scores[candidate.n_codes - 1] = -INFINITY;  // it would send every row left
  });
  const Index best = std::ranges::max_element(scores) - scores.begin();
  tree.columns[level] = columns[best / max_tree_codes];
  tree.thresholds[level] = best % max_tree_codes;
}

void Booster::fit_leaves(const TreePlan& plan, float* values, int n_threads) const {
  const Blocks blocks{rows_.n_training, block_rows};
  std::vector<LeafSums> block_sums(blocks.count());
  parallel_for(blocks.count(), n_threads, [&](Index block, int) {
    const Index first = blocks.first(block);
    boosting_kernels().sum_leaves(&leaves_[first], &derivatives_[first], blocks.length(block),
                                  block_sums[block].data());
  });
  for (int leaf = 0; leaf < 1 << plan.depth; ++leaf) {
    PackedDerivatives sum = 0;
    for (const LeafSums& sums : block_sums) sum += sums[leaf];
    const float gradient = static_cast<float>(sum >> 32) * units_.gradient;
    const float hessian = static_cast<float>(static_cast<std::int32_t>(sum)) * units_.hessian;
    values[leaf] = plan.rate * std::clamp(-gradient / (hessian + plan.ridge), -plan.max_step, plan.max_step);
  }
}

}  // namespace steelyard
