// Trees as a circuit of bitwise operations, each on one bit of all 512 rows of a block.
//
// Number a tree's leaves from left to right, and let G_i be the set of rows whose leaf is i or later. A node whose
// leaves are [low, high), and whose right child starts at leaf `middle`, gives
//
//     G_middle = goes_right ? G_low : G_high,
//
// which is one instruction, for any shape of tree. The binary search that bins a column is a tree too, so the same gate
// turns the bits of a bin index into `goes_right` for each threshold.
//
// The sets are nested, so the exclusive ors of every second, fourth, ... of them encode the leaf's index in Gray code.
// Five such bits index a table of 32 values, which fits in registers. A large tree takes several lookups, and small
// trees share one. Values are fixed-point integers, whose sum does not depend on the order.
#pragma once

#include <cstdint>

#include "simd/model.hpp"

namespace steelyard {

// One bit per row.
struct alignas(64) RowSet {
  std::uint32_t words[model_block_rows / 32];
};

// A row set's offset into the scratch memory, in bytes.
using Wire = std::uint32_t;

struct Gate {
  Wire condition, if_set, if_clear;
};

inline constexpr int lookup_bits = 5;
inline constexpr int lookup_size = 1 << lookup_bits;

// Bit 0 of the index is the exclusive or of the first 16 wires, bit 1 of the next 8, and so on.
struct Lookup {
  Wire wires[lookup_size - 1];
};

// The indices of one lookup, a byte per row. Byte b of word w of set s belongs to row 32 w + 8 b + s.
struct LeafIndices {
  RowSet sets[8];
};

// Row 32 w + k is at [k][w].
struct alignas(64) LeafSums {
  std::uint32_t sums[32][model_block_rows / 32];
};

struct ForestKernels {
  // out[s] is the outcome of step s of the search, and out[depth] the rows that are NaN. Returns whether any is.
  bool (*bin_column)(const Search& search, const double* x, Index n_rows, RowSet* out);
  // Gate g writes out[g].
  void (*run_gates)(const Gate* gates, Index n_gates, const RowSet* wires, RowSet* out);
  void (*find_leaves)(const Lookup* lookups, Index n_lookups, const RowSet* wires, LeafIndices* out);
  // Lookup k reads tables[k * lookup_size ...]. Sums wrap around.
  void (*add_leaves)(const LeafIndices* indices, const std::uint32_t* tables, Index n_lookups, LeafSums& total);
};

STEELYARD_DECLARE_KERNELS(ForestKernels, forest_kernels)

}  // namespace steelyard
