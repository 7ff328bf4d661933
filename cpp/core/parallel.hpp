// All use of OpenMP. Without it every loop here runs serially.
//
// Work is split into blocks whose bounds depend on the input alone. A reduction keeps one partial result per block and
// adds them in block order, so results are bit-identical for any thread count.
#pragma once

#include <algorithm>
#include <functional>

#include "simd/columns.hpp"

namespace steelyard {

// Rows [0, n_rows) split into blocks of `size` rows; the last may be shorter.
struct Blocks {
  Index n_rows;
  Index size;

  // Returns at most `max_count` blocks, each a multiple of `unit` rows, which bounds the memory of partial results.
  static Blocks with_max_count(Index max_count, Index n_rows, Index unit) {
    return {n_rows, std::max<Index>(1, (n_rows + max_count * unit - 1) / (max_count * unit)) * unit};
  }
  Index count() const { return (n_rows + size - 1) / size; }
  Index first(Index block) const { return block * size; }
  Index length(Index block) const { return std::min(size, n_rows - first(block)); }
};

#ifdef _OPENMP
inline constexpr int openmp_version = _OPENMP;
#else
inline constexpr int openmp_version = 0;
#endif

int get_max_threads();

// A forked child hangs in its first parallel region if the parent still has a pool, so the pool is released before each
// fork. Where that fails, the child runs serially.
void register_fork_handlers();

using LoopBody = std::function<void(Index task, int thread)>;

// Calls body(task, thread) for each task in [0, n_tasks), in any order, with thread in [0, min(n_threads, n_tasks)).
// If tasks throw, the exception of the lowest task index is rethrown, whatever the thread count. A nested loop is
// serial.
void parallel_for(Index n_tasks, int n_threads, const LoopBody& body);

// Calls `body` on this thread, inside one OpenMP region whose other threads serve its calls of `parallel_for`. Use it
// for a sequence of short loops: a region ends in a barrier, which takes a time slice if a thread is descheduled.
void run_with_team(int n_threads, const std::function<void()>& body);

}  // namespace steelyard
