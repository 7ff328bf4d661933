// The difference between the two CDFs is known at every bucket edge, and is bounded inside a bucket by its positive and
// negative weight. Rows are sorted only in buckets where the difference could reach a new maximum (for KS) or change
// sign (for Wasserstein). Elsewhere the sums give the exact result.
#include "core/closure.hpp"

#include <algorithm>
#include <cmath>

#include "core/parallel.hpp"

namespace steelyard {
namespace {

// The total weight of each sample, which normalizes a pair of cumulative sums to a CDF difference.
struct Totals {
  double source = 0, target = 0;

  bool is_positive() const { return source > 0 && target > 0; }
  double get_cdf_difference(double s, double t) const { return s / source - t / target; }
  // Bounds on the increase and the decrease of the CDF difference inside a bucket.
  double get_max_increase(const Sums& s, const Sums& t) const {
    return get_cdf_difference(s.magnitude + s.weight, t.weight - t.magnitude) / 2;
  }
  double get_max_decrease(const Sums& s, const Sums& t) const {
    return get_cdf_difference(s.magnitude - s.weight, -t.weight - t.magnitude) / 2;
  }
};

Totals sum_weights(const Buckets& buckets, Index k, Index first, Index end) {
  Totals sum;
  for (Index b = first; b < end; ++b) {
    sum.source += buckets.source.sums(b, k).weight;
    sum.target += buckets.target.sums(b, 0).weight;
  }
  return sum;
}

// Calls visit(b, CDF difference before, CDF difference after) for each non-empty bucket in [first, end).
template <class Visit>
void for_each_bucket(const Buckets& buckets, Index k, Index first, Index end, const Totals& totals, Visit&& visit) {
  double source = 0, target = 0, before = 0;
  for (Index b = first; b < end; ++b) {
    if (buckets.count(b) == 0) continue;
    source += buckets.source.sums(b, k).weight;
    target += buckets.target.sums(b, 0).weight;
    const double after = totals.get_cdf_difference(source, target);
    visit(b, before, after);
    before = after;
  }
}

void compute_moments(const BucketedSample& sample, Index k, const Buckets& buckets, double total, double& mean,
                     double& variance) {
  double moment = 0;
  for (Index b = 0; b < buckets.size(); ++b) moment += sample.sums(b, k).moment;
  const double offset = total > 0 ? moment / total : std::nan("");
  mean = buckets.center() + offset;
  variance = sample.second_moment[k] / total - offset * offset;
}

std::vector<BucketSummary> make_profile(const Buckets& buckets) {
  std::vector<BucketSummary> summaries;
  summaries.reserve(buckets.size());
  for (Index b = 0; b < buckets.size(); ++b) {
    if (buckets.count(b) == 0) continue;
    const Sums &s = buckets.source.sums(b, 0), &t = buckets.target.sums(b, 0);
    summaries.push_back({buckets.low(b), buckets.high(b), s.weight, s.magnitude, s.square, t.weight, t.square});
    if (b == buckets.size() - 1) summaries.back().low = summaries.back().high = std::nan("");
  }
  return summaries;
}

template <int K>
class ColumnComparator {
 public:
  ColumnComparison run(Column source, const Columns& source_weights, Column target, const Columns& target_weights,
                       const double* design_effects, const ComparisonOptions& options) {
    buckets_.fill(source, source_weights, target, target_weights);
    const Index end = buckets_.size();
    ColumnComparison result{std::vector<Distances>(K), {}};
    is_unresolved_.assign(end, false);
    unresolved_.clear();
    Totals all[K], finite[K];
    for (Index k = 0; k < K; ++k) {
      Distances& out = result.distances[k];
      all[k] = sum_weights(buckets_, k, 0, end);
      finite[k] = sum_weights(buckets_, k, 1, end - 2);
      out.ks = bound_ks(k, all[k]);
      out.wasserstein = options.detailed && finite[k].is_positive() ? bound_wasserstein(k, finite[k]) : std::nan("");
      compute_moments(buckets_.source, k, buckets_, finite[k].source, out.source_mean, out.source_variance);
      compute_moments(buckets_.target, 0, buckets_, finite[k].target, out.target_mean, out.target_variance);
    }
    gather_unresolved_buckets();
    for (const UnresolvedBucket& unresolved : unresolved_) {
      Distances& out = result.distances[unresolved.k];
      if (unresolved.is_ks) {
        for_each_sorted_row(unresolved, all[unresolved.k], [&](double difference, double width) {
          if (width > 0) out.ks = std::max(out.ks, std::abs(difference));
        });
      } else {
        for_each_sorted_row(unresolved, finite[unresolved.k],
                            [&](double difference, double width) { out.wasserstein += std::abs(difference) * width; });
      }
    }
    for (Index k = 0; k < K; ++k) {
      Distances& out = result.distances[k];
      out.ks_p_value = compute_ks_p_value(buckets_, k, out.ks / std::sqrt(design_effects[k]), options.multipliers);
    }
    if (options.detailed) result.profile = make_profile(buckets_);
    return result;
  }

 private:
  struct Row {
    double x, target, source[K];  // a row has weight in one sample only
  };
  // A bucket whose sums do not determine a distance, and the CDF difference at its lower edge.
  struct UnresolvedBucket {
    Index bucket, k;
    double difference;
    bool is_ks;
  };

  void mark_unresolved(Index b, Index k, double difference, bool is_ks) {
    is_unresolved_[b] = true;
    unresolved_.push_back({b, k, difference, is_ks});
  }

  // Returns the maximum CDF difference over bucket edges, and marks the buckets that could exceed it.
  double bound_ks(Index k, const Totals& totals) {
    double best = 0;
    for_each_bucket(buckets_, k, 0, buckets_.size(), totals,
                    [&](Index, double, double after) { best = std::max(best, std::abs(after)); });
    for_each_bucket(buckets_, k, 0, buckets_.size(), totals, [&](Index b, double difference, double) {
      const Sums &s = buckets_.source.sums(b, k), &t = buckets_.target.sums(b, 0);
      const bool could_exceed =
          difference + totals.get_max_increase(s, t) > best || totals.get_max_decrease(s, t) - difference > best;
      if (could_exceed && buckets_.has_distinct_values(b)) mark_unresolved(b, k, difference, true);
    });
    return best;
  }

  // Integrates the absolute CDF difference between buckets, and inside those where its sign is constant.
  double bound_wasserstein(Index k, const Totals& totals) {
    double area = 0, previous = 0;
    for_each_bucket(buckets_, k, 1, buckets_.size() - 2, totals, [&](Index b, double difference, double after) {
      const Sums &s = buckets_.source.sums(b, k), &t = buckets_.target.sums(b, 0);
      const double low = buckets_.low(b) - buckets_.center(), high = buckets_.high(b) - buckets_.center();
      if (difference != 0) area += std::abs(difference) * (low - previous);
      previous = high;
      if (!buckets_.has_distinct_values(b)) return;
      if (difference + totals.get_max_increase(s, t) > 0 && difference - totals.get_max_decrease(s, t) < 0) {
        mark_unresolved(b, k, difference, false);
      } else {
        area += std::abs(after * high - difference * low - totals.get_cdf_difference(s.moment, t.moment));  // by parts
      }
    });
    return area;
  }

  // Gathers the rows of the unresolved buckets in `rows_`, in order. Afterwards bucket b's rows end at cursor_[b].
  void gather_unresolved_buckets() {
    cursor_.resize(buckets_.size());
    Index n_unresolved = 0;
    for (Index b = 0; b < buckets_.size(); ++b) {
      cursor_[b] = n_unresolved;
      if (is_unresolved_[b]) n_unresolved += static_cast<Index>(buckets_.count(b));
    }
    if (n_unresolved == 0) return;
    if (std::ssize(rows_) < n_unresolved) rows_.resize(n_unresolved);
    gather_rows(buckets_.source, [&](Row& row, Index i) {
      for (int k = 0; k < K; ++k) row.source[k] = read_value(buckets_.source.weights->columns[k], i);
    });
    gather_rows(buckets_.target,
                [&](Row& row, Index i) { row.target = read_value(buckets_.target.weights->columns[0], i); });
    for (Index b = 0; b < buckets_.size(); ++b) {
      if (!is_unresolved_[b]) continue;
      const Index n = static_cast<Index>(buckets_.count(b));
      sort_bucket(rows_.data() + cursor_[b] - n, n, buckets_.low(b), buckets_.high(b));
    }
  }

  template <class SetWeights>
  void gather_rows(const BucketedSample& sample, SetWeights&& set_weights) {
    const std::uint16_t* bucket = sample.bucket_of_row.data();
    const std::uint8_t* is_unresolved = is_unresolved_.data();
    Index selected[closure_block];
    for (Index first = 0; first < sample.n_rows(); first += closure_block) {
      Index n_selected = 0;
      for (Index i = first, end = std::min(first + closure_block, sample.n_rows()); i < end; ++i) {
        selected[n_selected] = i;  // branchless, since the condition is unpredictable
        n_selected += is_unresolved[bucket[i]];
      }
      for (Index j = 0; j < n_selected; ++j) {
        Row row{read_value(sample.values, selected[j]), 0, {}};
        set_weights(row, selected[j]);
        rows_[cursor_[bucket[selected[j]]]++] = row;
      }
    }
  }

  // Values are nearly uniform inside a bucket, so one counting pass leaves little work for an insertion sort.
  void sort_bucket(Row* rows, Index n, double low, double high) {
    const auto by_value = [](const Row& a, const Row& b) { return a.x < b.x; };
    const double scale = static_cast<double>(2 * n) / (high - low);
    if (!std::isnormal(scale)) return std::sort(rows, rows + n, by_value);
    const auto get_slot = [&](const Row& row) {
      const double position = (row.x - low) * scale;
      return position > 0 ? static_cast<Index>(std::min(position, static_cast<double>(2 * n))) : 0;
    };
    slot_offsets_.assign(2 * n + 2, 0);
    unsorted_.assign(rows, rows + n);
    for (const Row& row : unsorted_) ++slot_offsets_[get_slot(row) + 1];
    Index max_slot_count = 0;
    for (Index p = 1; p < std::ssize(slot_offsets_); ++p) {
      max_slot_count = std::max(max_slot_count, slot_offsets_[p]);
      slot_offsets_[p] += slot_offsets_[p - 1];
    }
    for (const Row& row : unsorted_) rows[slot_offsets_[get_slot(row)]++] = row;
    for (Index p = 0, start = 0; max_slot_count > max_insertion && p <= 2 * n; start = slot_offsets_[p++]) {
      Row *first = rows + start, *end = rows + slot_offsets_[p];
      if (end - first > max_insertion && !std::is_sorted(first, end, by_value)) std::sort(first, end, by_value);
    }
    for (Index i = 1; i < n; ++i) {
      if (rows[i].x >= rows[i - 1].x) continue;
      const Row row = rows[i];
      Index j = i;
      for (; j > 0 && rows[j - 1].x > row.x; --j) rows[j] = rows[j - 1];
      rows[j] = row;
    }
  }

  // Calls visit(CDF difference, distance to the next row) after each row of a sorted bucket but the last.
  template <class Visit>
  void for_each_sorted_row(const UnresolvedBucket& unresolved, const Totals& totals, Visit&& visit) const {
    const Row* last = rows_.data() + cursor_[unresolved.bucket] - 1;
    const double per_source = 1 / totals.source, per_target = 1 / totals.target;
    double difference = unresolved.difference;
    for (const Row* row = last + 1 - static_cast<Index>(buckets_.count(unresolved.bucket)); row < last; ++row) {
      difference += row->source[unresolved.k] * per_source - row->target * per_target;
      visit(difference, row[1].x - row->x);
    }
  }

  static constexpr Index max_insertion = 16;

  Buckets buckets_;
  std::vector<std::uint8_t> is_unresolved_;
  std::vector<UnresolvedBucket> unresolved_;
  std::vector<Index> cursor_, slot_offsets_;
  std::vector<Row> rows_, unsorted_;
};

template <int K>
std::vector<ColumnComparison> compare_each(const Columns& source, const Columns& source_weights, const Columns& target,
                                           const Columns& target_weights, const ComparisonOptions& options) {
  std::vector<ColumnComparison> results(source.n_columns());
  const int n_threads = static_cast<int>(std::clamp<Index>(source.n_columns(), 1, std::max(options.n_threads, 1)));
  std::vector<ColumnComparator<K>> comparators(n_threads);
  parallel_for(source.n_columns(), n_threads, [&](Index c, int thread) {
    results[c] = comparators[thread].run(source.columns[c], source_weights, target.columns[c], target_weights,
                                         options.design_effects + c * K, options);
  });
  return results;
}

}  // namespace

std::vector<ColumnComparison> compare_columns(const Columns& source, const Columns& source_weights,
                                              const Columns& target, const Columns& target_weights,
                                              const ComparisonOptions& options) {
  constexpr decltype(&compare_each<1>) by_count[max_weight_vectors] = {compare_each<1>, compare_each<2>,
                                                                       compare_each<3>};
  return by_count[source_weights.n_columns() - 1](source, source_weights, target, target_weights, options);
}

}  // namespace steelyard
