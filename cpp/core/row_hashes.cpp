#include "core/row_hashes.hpp"

#include <algorithm>
#include <array>
#include <bit>

#include "core/parallel.hpp"

namespace steelyard {
namespace {

constexpr Index block_rows = 512;  // a block's hashes stay in the L1 cache while every column is mixed in
constexpr Index max_tasks = 256;
constexpr std::uint64_t multiplier = 0x9E3779B97F4A7C15;  // 2^64 over the golden ratio
constexpr std::uint64_t nan_bits = 0x7FF8000000000000;

// Calls body(first, count) for each block of rows.
template <class Body>
void for_each_block(Index n_rows, int n_threads, Body&& body) {
  const Blocks tasks = Blocks::with_max_count(max_tasks, n_rows, block_rows);
  parallel_for(tasks.count(), n_threads, [&](Index task, int) {
    const Index end = tasks.first(task) + tasks.length(task);
    for (Index first = tasks.first(task); first < end; first += block_rows) {
      body(first, std::min(block_rows, end - first));
    }
  });
}

}  // namespace

void hash_rows(const Columns& rows, std::uint64_t* hashes, int n_threads) {
  for_each_block(rows.n_rows, n_threads, [&](Index first, Index count) {
    alignas(64) std::array<double, block_rows> values;
    std::uint64_t* const block = hashes + first;
    std::fill_n(block, count, 0);
    for (const Column& column : rows.columns) {
      column_kernels().load_doubles(&column, 1, first, count, values.data(), block_rows);
      for (Index row = 0; row < count; ++row) {
        const double value = values[row] + 0.0;  // -0.0 becomes 0.0
        const std::uint64_t bits = value == value ? std::bit_cast<std::uint64_t>(value) : nan_bits;
        const std::uint64_t product = (block[row] ^ bits) * multiplier;
        block[row] = product ^ (product >> 29);
      }
    }
  });
}

// A block's binary searches advance together without branches, so their cache misses overlap.
void find_hashes(std::span<const std::uint64_t> hashes, std::span<const std::int32_t> sorted_hashes, bool* is_member,
                 int n_threads) {
  for_each_block(std::ssize(hashes), n_threads, [&](Index first, Index count) {
    const auto get_upper_bits = [&](Index row) { return static_cast<std::int32_t>(hashes[first + row] >> 32); };
    std::array<Index, block_rows> lower_bounds{};
    for (Index length = std::ssize(sorted_hashes); length > 1; length -= length / 2) {
      const Index half = length / 2;
      for (Index row = 0; row < count; ++row) {
        lower_bounds[row] += half * (sorted_hashes[lower_bounds[row] + half] <= get_upper_bits(row));
      }
    }
    for (Index row = 0; row < count; ++row) {
      is_member[first + row] = !sorted_hashes.empty() && sorted_hashes[lower_bounds[row]] == get_upper_bits(row);
    }
  });
}

}  // namespace steelyard
