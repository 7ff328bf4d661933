// Definitions common to the model kernels: the size of a block of rows, and sorted cuts laid out for search.
#pragma once

#include "simd/columns.hpp"

namespace steelyard {

// One bit per row of a block fills a cache line, and the widest vector.
inline constexpr Index model_block_rows = 512;

// The stride between the columns of a block. The extra cache line prevents cache-set conflicts between them.
inline constexpr Index slot_pitch = model_block_rows + 8;

// Loops may read and write rows up to the next multiple of this. Columns of a block are aligned to 64 bytes.
inline constexpr Index model_row_padding = 64;

// A binary search for the number of cuts <= x, which is 0 for NaN.
//
// The outcome of step s is bit s of a row's *path*, so the path is that number with its `depth` bits reversed.
// Step s compares with entry 2^s + path, and unused entries are NaN.
struct Search {
  const double* cuts;
  const float* rounded_cuts;
  int depth;
};

}  // namespace steelyard
