// Two samples of one variable, summed into ordered buckets that hold similar numbers of rows.
#pragma once

#include <array>
#include <vector>

#include "core/reader.hpp"
#include "simd/closure.hpp"

namespace steelyard {

// One sample's rows and their sums by bucket.
struct BucketedSample {
  Column values;
  const Columns* weights;
  std::vector<std::uint16_t> bucket_of_row;
  std::vector<Slot> table;
  std::array<double, max_weight_vectors> second_moment;

  Index n_rows() const { return weights->n_rows; }
  Index n_weight_vectors() const { return weights->n_columns(); }
  const Extent& extent(Index bucket) const { return table[bucket * (n_weight_vectors() + 1)].extent; }
  const Sums& sums(Index bucket, Index k) const { return table[bucket * (n_weight_vectors() + 1) + 1 + k].sums; }
};

// Equal values share a bucket. The first bucket holds -inf, and the last two +inf and NaN.
class Buckets {
 public:
  // `target_weights` has one column. Memory is reused across calls.
  void fill(Column source_values, const Columns& source_weights, Column target_values, const Columns& target_weights);

  Index size() const { return size_; }
  bool is_finite(Index b) const { return b > 0 && b < size_ - 2; }
  double center() const { return center_; }
  double count(Index b) const { return source.extent(b).count + target.extent(b).count; }
  double low(Index b) const;
  double high(Index b) const;
  bool has_distinct_values(Index b) const { return is_finite(b) && low(b) < high(b); }

  BucketedSample source, target;

 private:
  void compute_layout();
  void add_sample(BucketedSample& sample) const;

  double center_ = 0, scale_ = 1;
  Index size_ = 0;
  std::array<KeyCell, n_key_cells> cells_;
};

inline double Buckets::low(Index b) const {
  const double s = source.extent(b).low, t = target.extent(b).low;
  return s < t ? s : t;
}

inline double Buckets::high(Index b) const {
  const double s = source.extent(b).high, t = target.extent(b).high;
  return s > t ? s : t;
}

}  // namespace steelyard
