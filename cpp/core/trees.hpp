// A forest's nodes, validated and reordered, with leaves in fixed point.
#pragma once

#include "core/steps.hpp"

namespace steelyard {

// A row goes right where an odd number of the split's thresholds are below it. Most splits have one.
struct Split {
  double threshold;
  std::int32_t column;
  std::int32_t child[2];  // a split, or the complement of a leaf
  std::int32_t first_flip, n_flips;
  // Its leaves are [low, high), and those of its right child start at `middle`.
  std::int32_t low, middle, high;
  std::int32_t depth;
  bool missing_right;
};

// Splits are stored tree by tree, parents first, and leaves from left to right.
struct Tree {
  std::int32_t first_split, first_leaf, n_splits;
};

// A leaf's value is the sum over digits of unit * leaves[leaf]. No row's sum of one digit overflows.
struct Digit {
  double unit;
  std::vector<std::int32_t> leaves;
};

struct Trees {
  Trees(std::span<const ForestArrays> forests, Index n_inputs, bool in_float32);

  // Traverses every tree for one row, and returns the sum of the leaves.
  double traverse_row(const double* const* columns, Index row) const;

  DoubleSpan get_flips(const Split& split) const { return DoubleSpan(flips).subspan(split.first_flip, split.n_flips); }

  std::vector<Tree> trees;
  std::vector<Split> splits;
  std::vector<double> flips;
  std::vector<Digit> digits;
  double steps_per_traversal = 0;  // if all leaves of a tree were equally likely

 private:
  // Appends a forest's trees, and the values of their leaves to `values`. `split_nodes` lists its splits.
  void add_forest(const ForestArrays& forest, IndexSpan split_nodes, std::vector<double>& values);
};

inline constexpr int max_digits = 4;

}  // namespace steelyard
