#include "core/closure_buckets.hpp"

#include <algorithm>
#include <cmath>
#include <limits>

namespace steelyard {
namespace {

constexpr Index buckets_per_value = 2;
constexpr Index max_subsample_size = 2048;  // per sample: a table of 8,192 buckets fits in the L2 cache
constexpr double infinity = std::numeric_limits<double>::infinity();

// Appends the finite values among `subsample_size` evenly spaced rows.
void append_subsample(const BucketedSample& sample, Index subsample_size, std::vector<double>& out) {
  subsample_size = std::min(subsample_size, sample.n_rows());
  const double spacing = static_cast<double>(sample.n_rows()) / static_cast<double>(subsample_size);
  for (Index i = 0; i < subsample_size; ++i) {
    const double value = read_value(sample.values, static_cast<Index>(static_cast<double>(i) * spacing));
    if (std::isfinite(value)) out.push_back(value);
  }
}

}  // namespace

void Buckets::fill(Column source_values, const Columns& source_weights, Column target_values,
                   const Columns& target_weights) {
  source.values = source_values;
  source.weights = &source_weights;
  target.values = target_values;
  target.weights = &target_weights;
  compute_layout();
  add_sample(source);
  add_sample(target);
}

// Assigns buckets to each cell in proportion to its subsampled values. A poor layout affects speed, never accuracy.
void Buckets::compute_layout() {
  const Index subsample_size = std::clamp<Index>((source.n_rows() + target.n_rows()) / 32, 128, max_subsample_size);
  std::vector<double> subsample;
  append_subsample(source, subsample_size, subsample);
  append_subsample(target, subsample_size, subsample);
  const Index n_finite = std::ssize(subsample);

  std::vector<double> quantile_sample;
  for (Index i = 0; i < n_finite; i += n_finite / 32 + 1) quantile_sample.push_back(subsample[i]);
  std::sort(quantile_sample.begin(), quantile_sample.end());
  center_ = quantile_sample.empty() ? 0 : quantile_sample[quantile_sample.size() / 2];
  scale_ = quantile_sample.empty()
               ? 1
               : 1 / (quantile_sample[quantile_sample.size() * 3 / 4] - quantile_sample[quantile_sample.size() / 4]);
  if (!std::isnormal(scale_)) scale_ = 1;

  cells_.fill({0, 0});
  subsample.resize(n_finite + closure_block);
  std::uint32_t key[closure_block];
  double offset[closure_block];
  for (Index first = 0; first < n_finite; first += closure_block) {
    const Index n = std::min(closure_block, n_finite - first);
    closure_kernels().make_keys(subsample.data() + first, n, center_, scale_, key, offset);
    for (Index i = 0; i < n; ++i) cells_[key[i] >> cell_shift].n_buckets += buckets_per_value;
  }

  int next = 1;
  bool in_empty_run = false;  // a run of cells without subsampled values shares one bucket
  for (int c = first_finite_cell; c < infinite_cell; ++c) {
    const int n_buckets = cells_[c].n_buckets;
    next += in_empty_run && n_buckets > 0;
    cells_[c].first_bucket = static_cast<std::uint16_t>(next);
    next += n_buckets;
    in_empty_run = n_buckets == 0;
  }
  next += in_empty_run;
  cells_[infinite_cell].first_bucket = static_cast<std::uint16_t>(next);
  cells_.back().first_bucket = static_cast<std::uint16_t>(next + 1);
  size_ = next + 2;
}

void Buckets::add_sample(BucketedSample& sample) const {
  const Index n_weight_vectors = sample.n_weight_vectors();
  sample.bucket_of_row.resize(sample.n_rows());
  sample.second_moment = {};
  sample.table.assign(size_ * (n_weight_vectors + 1), Slot{.sums = {}});
  for (Index b = 0; b < size_; ++b) sample.table[b * (n_weight_vectors + 1)].extent = {infinity, -infinity, 0, 0};

  const ClosureKernels& kernels = closure_kernels();
  const auto load = column_kernels().load_doubles;
  alignas(64) double x[closure_block] = {}, offset[closure_block], weights[max_weight_vectors * closure_block];
  alignas(64) std::uint32_t key[closure_block];
  for (Index first = 0; first < sample.n_rows(); first += closure_block) {
    const Index n = std::min(closure_block, sample.n_rows() - first);
    std::uint16_t* bucket = sample.bucket_of_row.data() + first;
    load(&sample.values, 1, first, n, x, 0);
    load(sample.weights->columns.data(), n_weight_vectors, first, n, weights, closure_block);
    kernels.make_keys(x, n, center_, scale_, key, offset);
    kernels.find_buckets(key, n, cells_.data(), bucket);
    kernels.fill[n_weight_vectors - 1](bucket, x, offset, weights, n, sample.table.data(), sample.second_moment.data());
  }
}

}  // namespace steelyard
