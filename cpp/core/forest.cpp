// Compiles trees into the circuit that simd/forest.hpp describes, and runs it.
#include "simd/forest.hpp"

#include <algorithm>
#include <cmath>
#include <memory>
#include <numeric>

#include "core/search.hpp"
#include "core/trees.hpp"

namespace steelyard {
namespace {

// The scratch memory holds: the empty row set, the full row set, each column's bin bits, the conditions, and one
// group's gates.
constexpr Wire wire_size = sizeof(RowSet), no_rows = 0, all_rows = wire_size;

// Trees are run in groups of about this many splits, whose gates stay in the L1 cache.
constexpr Index group_splits = 192;

// A step of a tree traversal takes about as long as this many splits of the circuit.
constexpr double splits_per_step = 1.5;

struct BinnedColumn {
  Index column;
  SortedCuts cuts;
  Wire first_bit;

  Wire get_nan_wire() const { return first_bit + cuts.depth() * wire_size; }
};

struct Group {
  Index n_gates, n_lookups;
};

struct Wiring {
  std::vector<Gate> gates;
  std::vector<Lookup> lookups;
};

// Assigns ids to the distinct thresholds of each column. std::unordered_map would take half the time of a compilation.
class Thresholds {
 public:
  struct Entry {
    double value;
    std::int32_t column;
  };

  explicit Thresholds(std::size_t max_count) : slots_(std::bit_ceil(2 * max_count + 2), -1) {}

  std::int32_t get_id(std::int32_t column, double value) {
    const auto bits = std::bit_cast<std::uint64_t>(value);
    const std::uint64_t hash = (bits ^ bits >> 32 ^ std::uint64_t(column) << 20) * 0x9E3779B97F4A7C15;
    for (std::size_t at = hash >> (64 - std::countr_zero(slots_.size()));; at = (at + 1) & (slots_.size() - 1)) {
      std::int32_t& slot = slots_[at];
      if (slot < 0) {
        slot = static_cast<std::int32_t>(entries.size());
        entries.push_back({value, column});
      }
      if (entries[slot].value == value && entries[slot].column == column) return slot;
    }
  }

  std::vector<Entry> entries;

 private:
  std::vector<std::int32_t> slots_;
};

class Circuit {
 public:
  Circuit(std::span<const ForestArrays> forests, Index n_columns, bool in_float32)
      : trees_(forests, n_columns, in_float32) {
    const std::vector<Wire> conditions = wire_conditions(n_columns);
    tables_.resize(trees_.digits.size());
    with_nan_.gates.reserve(trees_.splits.size());
    for (auto first = trees_.trees.begin(), last = first; first != trees_.trees.end(); first = last) {
      for (Index n = 0; last != trees_.trees.end() && n < group_splits; ++last) n += last->n_splits;
      wire_group({first, last}, conditions);
    }
    for (const Digit& digit : trees_.digits) {
      first_leaves_.push_back(0);
      for (const Tree& tree : trees_.trees) first_leaves_.back() += digit.leaves[tree.first_leaf];
    }
    wire_without_nan();
  }

  Index scratch_bytes() const {
    return std::ssize(trees_.digits) * sizeof(LeafSums) + largest_.n_lookups * sizeof(LeafIndices) + group_wire_ +
           largest_.n_gates * wire_size;
  }

  double nanoseconds_per_row() const { return 2.0 * columns_.size() + 0.003 * trees_.splits.size(); }

  void run(const double* const* columns, Index n_rows, double* out, std::byte* scratch) const {
    if (n_rows * trees_.steps_per_traversal * splits_per_step < trees_.splits.size()) {
      for (Index row = 0; row < n_rows; ++row) out[row] = trees_.traverse_row(columns, row);
      return;
    }
    const ForestKernels& kernels = forest_kernels();
    const std::size_t n_digits = trees_.digits.size();
    auto* const sums = reinterpret_cast<LeafSums*>(scratch);
    auto* const indices = reinterpret_cast<LeafIndices*>(sums + n_digits);
    auto* const wires = reinterpret_cast<RowSet*>(indices + largest_.n_lookups);
    std::ranges::fill(wires[no_rows / wire_size].words, 0u);
    std::ranges::fill(wires[all_rows / wire_size].words, ~0u);
    for (std::size_t d = 0; d < n_digits; ++d) {
      for (auto& words : sums[d].sums) std::ranges::fill(words, first_leaves_[d]);
    }

    bool any_nan = false;
    for (const BinnedColumn& binned : columns_) {
      any_nan |= kernels.bin_column(binned.cuts.search(), columns[binned.column], n_rows,
                                    wires + binned.first_bit / wire_size);
    }
    const Index n_conditions = ((any_nan ? group_wire_ : nan_wire_) - condition_wire_) / wire_size;
    kernels.run_gates(conditions_.data(), n_conditions, wires, wires + condition_wire_ / wire_size);

    const Wiring& wiring = any_nan ? with_nan_ : without_nan_;
    Index gate = 0, lookup = 0;
    for (const Group& group : groups_) {
      kernels.run_gates(wiring.gates.data() + gate, group.n_gates, wires, wires + group_wire_ / wire_size);
      kernels.find_leaves(wiring.lookups.data() + lookup, group.n_lookups, wires, indices);
      for (std::size_t d = 0; d < n_digits; ++d) {
        kernels.add_leaves(indices, tables_[d].data() + lookup * lookup_size, group.n_lookups, sums[d]);
      }
      gate += group.n_gates;
      lookup += group.n_lookups;
    }

    std::fill_n(out, model_block_rows, 0.0);
    for (std::size_t d = 0; d < n_digits; ++d) {
      const double unit = trees_.digits[d].unit;
      for (Index w = 0; 32 * w < n_rows; ++w) {
        for (Index k = 0; k < 32; ++k) out[32 * w + k] += unit * static_cast<std::int32_t>(sums[d].sums[k][w]);
      }
    }
  }

 private:
  Wire add_condition(Gate gate) {
    conditions_.push_back(gate);
    return condition_wire_ + static_cast<Wire>(conditions_.size() - 1) * wire_size;
  }

  // A column's thresholds, each with its id.
  using ThresholdIds = std::vector<std::pair<double, std::int32_t>>;

  // Sets above[n] to the rows above the threshold with id n.
  void wire_thresholds(const BinnedColumn& binned, const ThresholdIds& sorted, std::vector<Wire>& above) {
    std::vector<Wire> from_bin(2 * sorted.size() + 1, no_rows);
    from_bin[0] = all_rows;
    for (int step = 0; step < binned.cuts.depth(); ++step) {
      const Index half_width = Index{1} << (binned.cuts.depth() - 1 - step);
      for (Index bin = half_width; bin <= std::ssize(sorted); bin += 2 * half_width) {
        const Gate gate{binned.first_bit + step * wire_size, from_bin[bin - half_width], from_bin[bin + half_width]};
        above[sorted[bin - 1].second] = from_bin[bin] = add_condition(gate);
      }
    }
  }

  // Returns, for each split, the wire of the rows that go right.
  std::vector<Wire> wire_conditions(Index n_columns) {
    Thresholds distinct(trees_.splits.size() + trees_.flips.size());
    std::vector<std::int32_t> threshold_ids(trees_.splits.size());
    for (std::size_t s = 0; s < threshold_ids.size(); ++s) {
      const Split& split = trees_.splits[s];
      threshold_ids[s] = distinct.get_id(split.column, split.threshold);
      for (const double flip : trees_.get_flips(split)) distinct.get_id(split.column, flip);
    }
    std::vector<ThresholdIds> thresholds(n_columns);
    for (std::int32_t n = 0; const auto [value, column] : distinct.entries) thresholds[column].emplace_back(value, n++);
    std::vector<Wire> nan_wires(n_columns);
    for (Index column = 0; column < n_columns; ++column) {
      auto& sorted = thresholds[column];
      if (sorted.empty()) continue;
      std::ranges::sort(sorted, {}, &ThresholdIds::value_type::first);
      std::vector<double> cuts;  // x > threshold is x >= the next float, and nothing is above infinity
      for (const auto& [t, _] : sorted) cuts.push_back(t == INFINITY ? NAN : std::nextafter(t, INFINITY));
      columns_.push_back({column, SortedCuts(cuts), condition_wire_});
      nan_wires[column] = columns_.back().get_nan_wire();
      condition_wire_ = nan_wires[column] + wire_size;
    }
    std::vector<Wire> above(distinct.entries.size());
    for (const BinnedColumn& binned : columns_) wire_thresholds(binned, thresholds[binned.column], above);

    std::vector<Wire> wires(threshold_ids.size());
    for (std::size_t s = 0; s < wires.size(); ++s) {
      const Split& split = trees_.splits[s];
      wires[s] = above[threshold_ids[s]];
      bool flipped = false;
      for (const double flip : trees_.get_flips(split)) {
        wires[s] = add_condition({above[distinct.get_id(split.column, flip)], flipped ? all_rows : no_rows, wires[s]});
        flipped = !flipped;
      }
    }

    // NaN is below every cut, so a split that sends it right needs one more gate.
    nan_wire_ = condition_wire_ + static_cast<Wire>(conditions_.size()) * wire_size;
    struct Routed {
      Wire by_nan_direction[2];
      std::int32_t column;
    };
    std::vector<Routed> routed(nan_wire_ / wire_size);
    for (std::size_t s = 0; s < wires.size(); ++s) {
      Routed& route = routed[wires[s] / wire_size];
      route.by_nan_direction[trees_.splits[s].missing_right] = wires[s];
      route.column = trees_.splits[s].column;
    }
    for (auto& [by_direction, column] : routed) {
      if (by_direction[1] != no_rows) by_direction[1] = add_condition({nan_wires[column], all_rows, by_direction[1]});
    }
    for (std::size_t s = 0; s < wires.size(); ++s) {
      wires[s] = routed[wires[s] / wire_size].by_nan_direction[trees_.splits[s].missing_right];
    }
    group_wire_ = condition_wire_ + static_cast<Wire>(conditions_.size()) * wire_size;
    return wires;
  }

  void wire_group(std::span<const Tree> trees, const std::vector<Wire>& conditions) {
    // Breadth-first order across all trees separates each gate from its dependencies, which hides their latency.
    struct ScheduledSplit {
      std::int32_t depth, split, tree;
    };
    const auto first_split = trees.front().first_split, end_split = trees.back().first_split + trees.back().n_splits;
    std::vector<ScheduledSplit> order(end_split - first_split);
    std::vector<std::int32_t> next_at_depth(order.size() + 1);  // a counting sort
    for (auto s = first_split; s < end_split; ++s) ++next_at_depth[trees_.splits[s].depth + 1];
    std::partial_sum(next_at_depth.begin(), next_at_depth.end(), next_at_depth.begin());
    for (std::int32_t t = 0; t < std::ssize(trees); ++t) {
      for (auto s = trees[t].first_split; s < trees[t].first_split + trees[t].n_splits; ++s) {
        order[next_at_depth[trees_.splits[s].depth]++] = {trees_.splits[s].depth, s, t};
      }
    }
    const Index first_leaf = trees.front().first_leaf;
    std::vector<Wire> from_leaf(order.size() + trees.size() + 1, all_rows);
    Group group{0, 0};
    for (const auto [depth, s, t] : order) {
      const Split& split = trees_.splits[s];
      Wire& wire = from_leaf[split.middle - first_leaf];
      wire = conditions[s];
      if (depth == 0) continue;
      // The row set of a tree's first leaf is full. The one past its last leaf is empty, but shares its index with the
      // next tree's first.
      const Wire past_last[] = {from_leaf[split.high - first_leaf], no_rows};
      with_nan_.gates.push_back(
          {wire, from_leaf[split.low - first_leaf], past_last[split.high > trees[t].first_leaf + trees[t].n_splits]});
      wire = group_wire_ + static_cast<Wire>(group.n_gates++) * wire_size;
    }

    // Runs of up to 31 steps from leaf to leaf are packed into lookups, longest first.
    std::vector<std::pair<int, Index>> runs;
    for (const Tree& tree : trees) {
      for (int offset = 0; offset < tree.n_splits; offset += lookup_size - 1) {
        runs.emplace_back(std::min(lookup_size - 1, tree.n_splits - offset), tree.first_leaf + offset);
      }
    }
    std::ranges::sort(runs, std::greater());
    std::vector<Index> with_free_bits[lookup_bits + 1];
    for (const auto& [length, leaf] : runs) {
      const int bits = static_cast<int>(std::bit_width(static_cast<unsigned>(length)));
      int free_bits = bits;
      while (free_bits < lookup_bits && with_free_bits[free_bits].empty()) ++free_bits;
      if (free_bits == lookup_bits) {
        with_free_bits[free_bits].push_back(std::ssize(with_nan_.lookups));
        with_nan_.lookups.push_back({});
        for (auto& table : tables_) table.resize(table.size() + lookup_size);
        ++group.n_lookups;
      }
      const Index lookup = with_free_bits[free_bits].back();
      with_free_bits[free_bits].pop_back();
      with_free_bits[free_bits - bits].push_back(lookup);
      wire_run(lookup, lookup_bits - free_bits, bits, leaf,
               std::span(from_leaf).subspan(leaf - first_leaf + 1, length));
    }
    groups_.push_back(group);
    largest_ = {std::max(largest_.n_gates, group.n_gates), std::max(largest_.n_lookups, group.n_lookups)};
  }

  // Wires `bits` bits of a lookup's index, starting at `shift`, to the Gray code of a row's leaf offset from `leaf`.
  void wire_run(Index lookup, int shift, int bits, Index leaf, std::span<const Wire> steps) {
    const unsigned field = ((1u << bits) - 1) << shift;
    for (unsigned n = 1; n <= steps.size(); ++n) {
      const int bit = std::countr_zero(n);
      with_nan_.lookups[lookup].wires[lookup_size - (lookup_size >> (shift + bit)) + (n >> (bit + 1))] = steps[n - 1];
      const unsigned code = (n ^ n >> 1) << shift;
      for (std::size_t d = 0; d < tables_.size(); ++d) {
        const auto& leaves = trees_.digits[d].leaves;
        const auto rise = static_cast<std::uint32_t>(leaves[leaf + n]) - static_cast<std::uint32_t>(leaves[leaf]);
        for (unsigned other = 0; other < lookup_size; other = ((other | field) + 1) & ~field) {
          tables_[d][lookup * lookup_size + (other | code)] += rise;
        }
      }
    }
  }

  // A block without NaN skips the gates that route it.
  void wire_without_nan() {
    std::vector<Wire> bypassed(group_wire_ / wire_size + largest_.n_gates);
    for (Wire w = 0; w < bypassed.size(); ++w) bypassed[w] = w * wire_size;
    for (Wire wire = nan_wire_; wire < group_wire_; wire += wire_size) {
      bypassed[wire / wire_size] = conditions_[(wire - condition_wire_) / wire_size].if_clear;
    }
    const auto bypass = [&](Wire& wire) { wire = bypassed[wire / wire_size]; };
    without_nan_ = with_nan_;
    for (Gate& gate : without_nan_.gates) {
      for (Wire* wire : {&gate.condition, &gate.if_set, &gate.if_clear}) bypass(*wire);
    }
    for (Lookup& lookup : without_nan_.lookups) std::ranges::for_each(lookup.wires, bypass);
  }

  Trees trees_;
  std::vector<BinnedColumn> columns_;
  Wire condition_wire_ = all_rows + wire_size, nan_wire_ = 0, group_wire_ = 0;  // where each kind of gate starts
  std::vector<Gate> conditions_;
  Wiring with_nan_, without_nan_;
  std::vector<Group> groups_;
  Group largest_{0, 0};
  std::vector<Aligned<std::uint32_t>> tables_;  // by digit
  std::vector<std::uint32_t> first_leaves_;     // their sum, by digit
};

}  // namespace

Step make_forest_step(std::span<const ForestArrays> forests, Index n_inputs, bool in_float32) {
  const auto circuit = std::make_shared<const Circuit>(forests, n_inputs, in_float32);
  return {n_inputs, circuit->scratch_bytes(), circuit->nanoseconds_per_row(),
          [circuit](const double* const* columns, Index n_rows, double* out, std::byte* scratch) {
            circuit->run(columns, n_rows, out, scratch);
          }};
}

}  // namespace steelyard
