// Newton boosting of the weighted cross-entropy with oblivious trees. The caller chooses every random draw and when to
// stop. simd/train/boosting.hpp describes the passes.
#pragma once

#include <vector>

#include "simd/train/boosting.hpp"

namespace steelyard {

// The first `n_training` rows are fitted. The others only receive the trees' values, for validation.
struct BoostingRows {
  const std::uint8_t* codes;  // column-major
  const float *y, *weight;
  float* logit;
  Index n_rows, n_training, n_columns;
};

// The search space of one tree.
struct TreePlan {
  int depth;
  Index n_candidates;
  const std::int32_t* columns;    // (depth, n_candidates)
  Index first_row, n_split_rows;  // the training rows that choose the splits
  float ridge, max_step, rate;    // a leaf's value is rate * clip(-gradient / (Hessian + ridge), -max_step, max_step)
};

struct ObliviousTree {
  std::int32_t *columns, *thresholds;  // one per level
  float* values;                       // one per leaf
};

class Booster {
 public:
  explicit Booster(const BoostingRows& rows);

  // Writes the next tree, and adds its values to the logits.
  void add_tree(const TreePlan& plan, const ObliviousTree& tree, int n_threads);

 private:
  void choose_split(const TreePlan& plan, int level, const ObliviousTree& tree, int n_threads) const;
  void fit_leaves(const TreePlan& plan, float* values, int n_threads) const;
  const std::uint8_t* get_codes(Index column) const { return rows_.codes + column * rows_.n_rows; }

  BoostingRows rows_;
  DerivativeUnits units_;
  std::vector<int> code_counts_;
  std::vector<PackedDerivatives> derivatives_;
  std::vector<std::uint8_t> leaves_;
};

}  // namespace steelyard
