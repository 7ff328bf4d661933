// A non-owning table, which is the input of every pass over rows.
#pragma once

#include <vector>

#include "simd/columns.hpp"

namespace steelyard {

struct Columns {
  std::vector<Column> columns;
  Index n_rows = 0;

  Index n_columns() const { return static_cast<Index>(columns.size()); }
};

}  // namespace steelyard
