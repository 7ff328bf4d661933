#include "core/trees.hpp"

#include <algorithm>
#include <array>
#include <cmath>
#include <utility>

namespace steelyard {
namespace {

// Keeps every offset into the scratch memory of a forest within 32 bits.
constexpr std::size_t max_nodes = std::size_t{1} << 24;

// Returns the indices of the split nodes, in order. Loops over them need no branch on the kind of node, which is hard
// to predict.
std::vector<std::int32_t> list_splits(const ForestArrays& forest) {
  std::vector<std::int32_t> nodes(forest.column.size());
  std::size_t count = 0;
  for (std::size_t node = 0; node < nodes.size(); ++node) {
    nodes[count] = static_cast<std::int32_t>(node);
    count += forest.column[node] != -1;
  }
  nodes.resize(count);
  return nodes;
}

void validate_forest(const ForestArrays& forest, IndexSpan split_nodes, Index n_inputs) {
  const std::size_t n = forest.column.size();
  require(forest.left.size() == n && forest.right.size() == n && forest.threshold.size() == n &&
              forest.value.size() == n && forest.missing_left.size() == n,
          "a forest's arrays must have one entry per node");
  std::vector<char> has_parent(n);
  const auto register_child = [&](Index parent, Index node) {
    require(node > parent && node < std::ssize(has_parent), "a node index is out of range");
    require(!has_parent[node], "a node must have one parent");
    has_parent[node] = true;
  };
  for (const Index root : forest.roots) register_child(-1, root);
  for (const Index node : split_nodes) {
    const Index column = forest.column[node];
    require(column >= 0 && column < std::ssize(forest.inputs) && forest.inputs[column] >= 0 &&
                forest.inputs[column] < n_inputs,
            "a node's column is out of range");
    require(!std::isnan(forest.threshold[node]), "a threshold must not be NaN");
    register_child(node, forest.left[node]);
    register_child(node, forest.right[node]);
  }
  require(forest.flip_node.size() == forest.flip_at.size(), "each flip must have a node and a threshold");
  for (std::size_t f = 0; f < forest.flip_node.size(); ++f) {
    const Index node = forest.flip_node[f], previous = f ? forest.flip_node[f - 1] : 0;
    require(node >= previous && node < std::ssize(has_parent), "a flip's node index is out of range");
    require(forest.flip_at[f] > (f && node == previous ? forest.flip_at[f - 1] : forest.threshold[node]),
            "a node's flips must increase");
  }
}

// Extracts the leading fixed-point digit from `values`. Its unit is the smallest power of two for which no row's sum
// overflows.
Digit extract_digit(const std::vector<Tree>& trees, std::vector<double>& values) {
  double max_abs_sum = 0;
  for (const Tree& tree : trees) {
    const auto [low, high] = std::ranges::minmax(std::span(values).subspan(tree.first_leaf, tree.n_splits + 1));
    max_abs_sum += std::max(-low, high);
  }
  require(max_abs_sum < 1e300, "a forest's leaves are too large");
  // The margin is for rounding, by half a unit in each of at most 2^24 trees.
  Digit digit{std::ldexp(1, std::ilogb(std::max(1.01 * max_abs_sum, 1e-280)) - 30), {}};
  // Adding and subtracting this rounds to the nearest integer, with no call to libm.
  constexpr double rounder = 0x1.8p52;
  const double per_unit = 1 / digit.unit;
  digit.leaves.resize(values.size());
  for (std::size_t leaf = 0; leaf < values.size(); ++leaf) {
    const double units = values[leaf] * per_unit + rounder - rounder;
    digit.leaves[leaf] = static_cast<std::int32_t>(units);
    values[leaf] -= digit.unit * units;
  }
  return digit;
}

}  // namespace

Trees::Trees(std::span<const ForestArrays> forests, Index n_inputs, bool in_float32) {
  std::size_t n_nodes = 0;
  for (const ForestArrays& forest : forests) n_nodes += forest.column.size() + forest.flip_at.size();
  require(n_nodes <= max_nodes, "the forests of a stage must have at most 16,777,216 nodes");
  std::vector<double> values;
  values.reserve(n_nodes);
  splits.reserve(n_nodes / 2);
  for (const ForestArrays& forest : forests) {
    const std::vector<std::int32_t> split_nodes = list_splits(forest);
    validate_forest(forest, split_nodes, n_inputs);
    add_forest(forest, split_nodes, values);
  }
  require(are_all_finite(values), "a forest's leaves must be finite");
  do {
    digits.push_back(extract_digit(trees, values));
  } while (digits.size() < max_digits &&
           (in_float32 ? digits.back().unit > 0x1p-22 : digits.size() < 2 || digits.back().unit > 0x1p-40));
}

void Trees::add_forest(const ForestArrays& forest, IndexSpan split_nodes, std::vector<double>& values) {
  const auto get_size = [](const auto& items) { return static_cast<std::int32_t>(items.size()); };
  // Children follow their parents, so one backward pass counts the splits under each node, and one forward pass numbers
  // the nodes in preorder. A node that no root reaches keeps a depth of -1.
  struct NodeLayout {
    std::int32_t n_splits = 0, split = 0, leaf = 0, depth = -1;
    std::int32_t as_child() const { return std::array{split, ~leaf}[n_splits == 0]; }
  };
  std::vector<NodeLayout> layouts(forest.column.size());
  for (auto it = split_nodes.rbegin(); it != split_nodes.rend(); ++it) {
    const Index node = *it;
    layouts[node].n_splits = 1 + layouts[forest.left[node]].n_splits + layouts[forest.right[node]].n_splits;
  }
  const std::size_t first_tree = trees.size();
  std::int32_t n_splits = get_size(splits), n_leaves = get_size(values);
  for (const std::int32_t root : forest.roots) {
    NodeLayout& layout = layouts[root];
    layout = {layout.n_splits, n_splits, n_leaves, 0};
    trees.push_back({n_splits, n_leaves, layout.n_splits});
    n_splits += layout.n_splits;
    n_leaves += layout.n_splits + 1;
  }
  splits.resize(n_splits);
  values.resize(n_leaves);

  // A split writes both children's values, and a leaf later overwrites the value of a child that is a split.
  const auto store_value = [&](Index node) { values[layouts[node].leaf] = forest.weight * forest.value[node]; };
  std::ranges::for_each(forest.roots, store_value);
  std::int32_t flip = 0;
  for (const Index node : split_nodes) {
    while (flip < get_size(forest.flip_node) && forest.flip_node[flip] < node) ++flip;
    const std::int32_t first_flip = flip;
    while (flip < get_size(forest.flip_node) && forest.flip_node[flip] == node) ++flip;
    const auto [n_under, split, leaf, depth] = layouts[node];
    if (depth < 0) continue;
    NodeLayout &left = layouts[forest.left[node]], &right = layouts[forest.right[node]];
    left = {left.n_splits, split + 1, leaf, depth + 1};
    right = {right.n_splits, split + 1 + left.n_splits, leaf + left.n_splits + 1, depth + 1};
    store_value(forest.left[node]);
    store_value(forest.right[node]);
    splits[split] = {.threshold = forest.threshold[node],
                     .column = forest.inputs[forest.column[node]],
                     .child = {left.as_child(), right.as_child()},
                     .first_flip = get_size(flips) + first_flip,
                     .n_flips = flip - first_flip,
                     .low = leaf,
                     .middle = right.leaf,
                     .high = leaf + n_under + 1,
                     .depth = depth,
                     .missing_right = !forest.missing_left[node]};
  }
  flips.insert(flips.end(), forest.flip_at.begin(), forest.flip_at.end());

  for (const Tree& tree : std::span(trees).subspan(first_tree)) {
    Index total_path_length = 0;  // each split lies on the path to each of its leaves
    for (const Split& split : std::span(splits).subspan(tree.first_split, tree.n_splits))
      total_path_length += split.high - split.low;
    steps_per_traversal += 1 + static_cast<double>(total_path_length) / (tree.n_splits + 1);
  }
}

double Trees::traverse_row(const double* const* columns, Index row) const {
  std::int64_t sums[max_digits] = {};
  // A batch of trees is traversed level by level without branches, so that their loads overlap.
  constexpr std::size_t batch = 128;
  for (std::size_t first = 0; first < trees.size(); first += batch) {
    std::int32_t nodes[batch + 1], leaves[batch + 1];
    int n_nodes = 0, n_leaves = 0;
    const auto push_node = [&](std::int32_t node) {
      nodes[n_nodes] = node;
      leaves[n_leaves] = ~node;
      n_nodes += node >= 0;
      n_leaves += node < 0;
    };
    for (const Tree& tree : std::span(trees).subspan(first, std::min(batch, trees.size() - first))) {
      push_node(tree.n_splits ? tree.first_split : ~tree.first_leaf);
    }
    while (const int n_active = std::exchange(n_nodes, 0)) {
      for (int i = 0; i < n_active; ++i) {
        const Split& split = splits[nodes[i]];
        const double x = columns[split.column][row];
        bool right = (x > split.threshold) | (std::isnan(x) & split.missing_right);
        for (const double flip : get_flips(split)) right ^= x > flip;
        nodes[i] = split.child[right];
      }
      for (int i = 0; i < n_active; ++i) push_node(nodes[i]);
    }
    for (std::size_t d = 0; d < digits.size(); ++d) {
      for (int i = 0; i < n_leaves; ++i) sums[d] += digits[d].leaves[leaves[i]];
    }
  }
  double total = 0;
  for (std::size_t d = 0; d < digits.size(); ++d) total += digits[d].unit * static_cast<double>(sums[d]);
  return total;
}

}  // namespace steelyard
