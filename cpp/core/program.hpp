// A compiled model, which evaluates each block of rows from the input columns to the final ratio while it is in cache.
#pragma once

#include <variant>

#include "core/columns.hpp"
#include "core/step.hpp"
#include "simd/compose.hpp"

namespace steelyard {

// An input column's index, or a step on earlier values. Values are numbered in order, one for each output of a node.
using Node = std::variant<Index, std::pair<Step, std::vector<Index>>>;

class Program {
 public:
  // `logits` has a value for each of `factors`, and then again for each further result.
  Program(std::vector<Node> nodes, std::vector<Index> logits, std::vector<Factor> factors, double max_ratio);

  double nanoseconds_per_row() const { return nanoseconds_per_row_; }

  Index n_results() const { return std::ssize(logits_) / std::ssize(factors_); }

  // Writes the capped ratio of each row, or its log, for one result after another. Returns a row whose logit is not
  // finite, or else -1.
  Index run(const Columns& rows, bool as_log, double* out, int n_threads) const;

 private:
  struct ScheduledStep {
    Step step;
    std::vector<Index> inputs;
    Index output;
  };

  // Values are stored in slots, each one column of a block. The first slots hold the input columns, in this order.
  std::vector<Index> columns_;
  std::vector<ScheduledStep> steps_;
  std::vector<Index> logits_;
  std::vector<Factor> factors_;
  double max_ratio_;
  Index n_slots_ = 0, max_inputs_ = 0, scratch_bytes_ = 0;
  double nanoseconds_per_row_ = 0;
};

// Counts the rows that have a value below lows[c] or above highs[c] in some column c.
Index count_outside(const Columns& rows, std::span<const double> lows, std::span<const double> highs, int n_threads);

}  // namespace steelyard
