// The memory layout of sorted cuts, and of tables with an entry per bin, for the search of simd/model.hpp.
#pragma once

#include <algorithm>
#include <bit>
#include <limits>

#include "core/step.hpp"

namespace steelyard {

class SortedCuts {
 public:
  explicit SortedCuts(std::span<const double> cuts)
      : depth_(static_cast<int>(std::bit_width(cuts.size()))),
        cuts_(get_table_size(depth_), std::numeric_limits<double>::quiet_NaN()) {
    for (Index bin = 1; bin <= std::ssize(cuts); ++bin) {
      const Index bit = Index{1} << get_step(bin);
      cuts_[bit | (get_path(bin) & (bit - 1))] = cuts[bin - 1];
    }
    rounded_.assign(cuts_.begin(), cuts_.end());
  }

  Search search() const { return {cuts_.data(), rounded_.data(), depth_}; }
  int depth() const { return depth_; }

  // Returns the search step that compares with the cut below `bin`.
  int get_step(Index bin) const { return depth_ - 1 - std::countr_zero(static_cast<std::size_t>(bin)); }

  Aligned<double> reorder_by_path(std::span<const double> by_bin) const {
    Aligned<double> table(get_table_size(depth_));
    for (Index bin = 0; bin < std::ssize(by_bin); ++bin) table[get_path(bin)] = by_bin[bin];
    return table;
  }

  // A lookup loads full vectors, even from a smaller table.
  static Index get_table_size(int depth) { return std::max<Index>(Index{1} << depth, 32); }

  Index get_path(Index bin) const {
    Index path = 0;
    for (int step = 0; step < depth_; ++step) path |= (bin >> (depth_ - 1 - step) & 1) << step;
    return path;
  }

 private:
  int depth_;
  Aligned<double> cuts_;
  Aligned<float> rounded_;
};

}  // namespace steelyard
