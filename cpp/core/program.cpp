#include "core/program.hpp"

#include <algorithm>
#include <cstdint>
#include <map>
#include <numeric>
#include <utility>

#include "core/parallel.hpp"
#include "core/steps.hpp"
#include "simd/transforms.hpp"

namespace steelyard {
namespace {

// Returns this thread's workspace. It persists between calls, since page faults cost more than a small call.
double* get_workspace(Index n_slots, Index extra_bytes) {
  thread_local Aligned<double> memory;
  const std::size_t size = n_slots * slot_pitch + (extra_bytes + sizeof(double) - 1) / sizeof(double);
  if (memory.size() < size) memory.assign(size, 0.0);
  return memory.data();
}

// Long tasks keep threads from waiting on each other's page faults in a new output array.
Blocks split_tasks(Index n_rows, int n_threads) {
  return Blocks::with_max_count(16 * n_threads, n_rows, model_block_rows);
}

// Prefetches the rows of the next block.
class Prefetcher {
 public:
  explicit Prefetcher(const std::vector<Column>& columns) {
    for (const Column& column : columns) {
      const auto start = reinterpret_cast<std::uintptr_t>(column.data);
      if (column.stride > 0 && (streams_.empty() || start - streams_.back().start >= line)) {
        streams_.push_back({start, column.stride, std::max(line, column.stride)});
      }
    }
  }

  void prefetch_rows(Index first, Index end) const {
    for (const auto [start, stride, step] : streams_) {
      for (Index at = first * stride; at < end * stride; at += step) {
#ifdef __GNUC__
        __builtin_prefetch(reinterpret_cast<const void*>(start + at), 0, 2);
#endif
      }
    }
  }

 private:
  static constexpr Index line = 64;
  struct Stream {
    std::uintptr_t start;
    Index stride, step;  // in bytes, from row to row and from fetch to fetch
  };
  std::vector<Stream> streams_;
};

Index count_outputs(const Node& node) { return node.index() == 0 ? 1 : std::get<1>(node).first.n_outputs; }

// Adds a node for each distinct position that steps request, and renumbers `logits` to match.
std::vector<Node> add_position_nodes(std::vector<Node> input_nodes, std::vector<Index>& logits) {
  std::vector<Node> nodes;
  std::vector<Index> new_index;
  Index n_values = 0;
  const auto renumber = [&](std::vector<Index>& inputs) {
    for (Index& input : inputs) {
      require(input >= 0 && input < std::ssize(new_index), "a step must read earlier nodes");
      input = new_index[input];
    }
  };
  std::map<std::pair<Index, std::vector<double>>, Index> position_nodes;
  for (Node& node : input_nodes) {
    if (node.index() == 1) {
      auto& [step, inputs] = std::get<1>(node);
      require(std::ssize(inputs) == step.n_inputs, "a step has the wrong number of inputs");
      renumber(inputs);
      for (const auto& [input, knots] : std::exchange(step.positions, {})) {
        const auto [entry, is_new] = position_nodes.try_emplace({inputs[input], knots}, n_values);
        n_values += 2 * is_new;
        if (is_new) nodes.emplace_back(std::pair(make_position_step(knots), std::vector{inputs[input]}));
        inputs.insert(inputs.end(), {entry->second, entry->second + 1});
      }
    }
    for (Index k = 0; k < count_outputs(node); ++k) new_index.push_back(n_values++);
    nodes.push_back(std::move(node));
  }
  renumber(logits);
  return nodes;
}

}  // namespace

Program::Program(std::vector<Node> input_nodes, std::vector<Index> logits, std::vector<Factor> factors,
                 double max_ratio)
    : factors_(std::move(factors)), max_ratio_(max_ratio), max_inputs_(std::ssize(logits)) {
  require(!factors_.empty() && logits.size() % factors_.size() == 0, "each factor must have a logit");
  require(max_ratio > 0, "max_ratio must be positive");
  const std::vector<Node> nodes = add_position_nodes(std::move(input_nodes), logits);
  const Index n_nodes = std::ssize(nodes);
  std::vector<Index> first_value{0};
  for (const Node& node : nodes) first_value.push_back(first_value.back() + count_outputs(node));
  std::vector<Index> slot(first_value.back()), last_reader(first_value.back());
  const auto record_reads = [&](const std::vector<Index>& inputs, Index reader) {
    for (const Index input : inputs) last_reader[input] = reader;
  };
  std::vector<std::pair<Index, Index>> loads;
  for (Index n = 0; n < n_nodes; ++n) {
    if (const Index* column = std::get_if<0>(&nodes[n])) {
      require(*column >= 0, "a column index is out of range");
      loads.emplace_back(*column, first_value[n]);
    } else {
      record_reads(std::get<1>(nodes[n]).second, n);
    }
  }
  record_reads(logits, n_nodes);
  std::ranges::sort(loads);  // neighboring columns of a row-major array are loaded together
  for (const auto& [column, value] : loads) {
    columns_.push_back(column);
    slot[value] = n_slots_++;
    nanoseconds_per_row_ += 0.5;
  }

  std::vector<Index> free_slots;
  for (Index n = 0; n < n_nodes; ++n) {
    if (nodes[n].index() == 0) continue;
    const auto& [step, inputs] = std::get<1>(nodes[n]);
    const bool needs_new_slot = free_slots.empty() || step.n_outputs > 1;  // several outputs need neighboring slots
    for (Index value = first_value[n]; value < first_value[n + 1]; ++value) {
      slot[value] = needs_new_slot ? n_slots_++ : free_slots.back();
    }
    if (!needs_new_slot) free_slots.pop_back();
    steps_.push_back({step, {}, slot[first_value[n]]});
    for (const Index input : inputs) {
      steps_.back().inputs.push_back(slot[input]);
      if (last_reader[input] != n) continue;
      free_slots.push_back(slot[input]);
      last_reader[input] = -1;  // a step may read the same input twice
    }
    max_inputs_ = std::max(max_inputs_, std::ssize(inputs));
    scratch_bytes_ = std::max(scratch_bytes_, step.scratch_bytes);
    nanoseconds_per_row_ += step.nanoseconds_per_row;
  }
  for (const Index logit : logits) logits_.push_back(slot[logit]);
  nanoseconds_per_row_ += 2 * static_cast<double>(logits.size() / factors_.size());
}

Index Program::run(const Columns& rows, bool as_log, double* out, int n_threads) const {
  require(columns_.empty() || columns_.back() < rows.n_columns(), "the rows have too few columns");
  std::vector<Column> input_columns;
  for (const Index column : columns_) input_columns.push_back(rows.columns[column]);
  const Prefetcher prefetcher(input_columns);
  const RatioSpec spec{factors_.data(), std::ssize(factors_), max_ratio_, 1.0, as_log};
  const Index fetch_rows = std::min<Index>(32, model_block_rows / (std::ssize(steps_) + 1) / 8 * 8 + 8);
  const Blocks tasks = split_tasks(rows.n_rows, n_threads);
  std::vector<Index> bad_rows(tasks.count(), rows.n_rows);

  parallel_for(tasks.count(), n_threads, [&](Index task, int) {
    double* const slots = get_workspace(n_slots_, scratch_bytes_);
    auto* const scratch = reinterpret_cast<std::byte*>(slots + n_slots_ * slot_pitch);
    std::vector<const double*> pointers(max_inputs_);
    const auto get_slot_pointers = [&](const std::vector<Index>& inputs) {
      std::ranges::transform(inputs, pointers.begin(), [&](Index slot) { return slots + slot * slot_pitch; });
      return pointers.data();
    };
    const Index end = tasks.first(task) + tasks.length(task);
    for (Index first = tasks.first(task); first < end; first += model_block_rows) {
      const Index n_rows = std::min(model_block_rows, end - first);
      column_kernels().load_doubles(input_columns.data(), std::ssize(input_columns), first, n_rows, slots, slot_pitch);
      // Prefetching part of the next block before each step overlaps memory latency with arithmetic.
      Index fetched = first + n_rows;
      for (const ScheduledStep& scheduled : steps_) {
        const Index from = std::exchange(fetched, std::min(end, fetched + fetch_rows));
        prefetcher.prefetch_rows(from, fetched);
        scheduled.step.run(get_slot_pointers(scheduled.inputs), n_rows, slots + scheduled.output * slot_pitch, scratch);
      }
      Index first_invalid = n_rows;
      const double* const* logits = get_slot_pointers(logits_);
      for (Index result = 0; result < n_results(); ++result) {
        double* const written = out + result * rows.n_rows + first;
        const Index invalid_row = compose_kernels().compose(spec, logits, nullptr, first_invalid, written);
        if (invalid_row >= 0) first_invalid = invalid_row;
        for (Index f = 0; f < spec.n_factors; ++f)
          first_invalid = transform_kernels().count_leading_finite(*logits++, first_invalid);
      }
      if (first_invalid < n_rows) {
        bad_rows[task] = first + first_invalid;
        return;
      }
    }
  });
  const auto first_invalid = std::ranges::find_if(bad_rows, [&](Index row) { return row < rows.n_rows; });
  return first_invalid == bad_rows.end() ? -1 : *first_invalid;
}

Index count_outside(const Columns& rows, std::span<const double> lows, std::span<const double> highs, int n_threads) {
  require(lows.size() == rows.columns.size() && highs.size() == lows.size(), "each column must have a range");
  const Blocks tasks = split_tasks(rows.n_rows, n_threads);
  std::vector<Index> counts(tasks.count());
  parallel_for(tasks.count(), n_threads, [&](Index task, int) {
    double* const slots = get_workspace(rows.n_columns(), 0);
    const Index end = tasks.first(task) + tasks.length(task);
    for (Index first = tasks.first(task); first < end; first += model_block_rows) {
      const Index n_rows = std::min(model_block_rows, end - first);
      column_kernels().load_doubles(rows.columns.data(), rows.n_columns(), first, n_rows, slots, slot_pitch);
      counts[task] +=
          transform_kernels().count_outside(slots, slot_pitch, lows.data(), highs.data(), rows.n_columns(), n_rows);
    }
  });
  return std::accumulate(counts.begin(), counts.end(), Index{0});
}

}  // namespace steelyard
