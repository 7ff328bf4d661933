// A hash of each row's values, and membership in a sorted set of such hashes.
#pragma once

#include <cstdint>
#include <span>

#include "core/columns.hpp"

namespace steelyard {

// Writes a 64-bit hash of each row. It depends on the values alone, and not on their width or memory layout.
// All NaNs hash alike, and so do both zeros. Model files store these hashes, so the function must never change.
void hash_rows(const Columns& rows, std::uint64_t* hashes, int n_threads);

// Writes whether the upper 32 bits of each hash, as a signed integer, occur in the ascending `sorted_hashes`.
void find_hashes(std::span<const std::uint64_t> hashes, std::span<const std::int32_t> sorted_hashes, bool* is_member,
                 int n_threads);

}  // namespace steelyard
