// Functions of single columns, such as bin codes and normal scores, written out as a table for training.
#pragma once

#include <algorithm>

#include "core/columns.hpp"
#include "core/parallel.hpp"
#include "core/step.hpp"

namespace steelyard {

// Writes steps[k] of column columns[k] to out[row * pitch + k]. Each step has one input.
template <class T>
void tabulate(const Columns& table, std::span<const Step> steps, std::span<const Index> columns, T* out, Index pitch,
              int n_threads) {
  require(steps.size() == columns.size(), "each step must have a column");
  Index scratch_bytes = 0;
  for (std::size_t k = 0; k < steps.size(); ++k) {
    require(steps[k].n_inputs == 1 && steps[k].positions.empty(), "each step must read one column");
    require(columns[k] >= 0 && columns[k] < table.n_columns(), "a step's column is out of range");
    scratch_bytes = std::max(scratch_bytes, steps[k].scratch_bytes);
  }
  const Blocks tasks{table.n_rows, 32 * model_block_rows};
  parallel_for(tasks.count(), n_threads, [&](Index task, int) {
    Aligned<double> in(model_block_rows), values(model_block_rows);
    Aligned<std::byte> scratch(scratch_bytes);
    const double* const input = in.data();
    const Index end = tasks.first(task) + tasks.length(task);
    for (Index first = tasks.first(task); first < end; first += model_block_rows) {
      const Index n_rows = std::min(model_block_rows, end - first);
      for (Index k = 0; k < std::ssize(steps); ++k) {
        if (k == 0 || columns[k] != columns[k - 1]) {
          column_kernels().load_doubles(&table.columns[columns[k]], 1, first, n_rows, in.data(), model_block_rows);
        }
        steps[k].run(&input, n_rows, values.data(), scratch.data());
        for (Index i = 0; i < n_rows; ++i) out[(first + i) * pitch + k] = static_cast<T>(values[i]);
      }
    }
  });
}

}  // namespace steelyard
