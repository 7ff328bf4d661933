#include "simd/weights.hpp"

#include "simd/vectors.hpp"

namespace steelyard::STEELYARD_ISA {
namespace {

Vector mask_to_ones(Vector::batch_bool_type mask) { return xsimd::select(mask, Vector(1), Vector(0)); }

void summarize_weights(const double* weights, Index n_rows, double scale, double limit, WeightSums& sums) {
  Vector sum(0), squares(0), negative_sum(0), n_negative(0), n_nonzero(0), low(sums.min), high(sums.max);
  for_each_vector(n_rows, [&](Index row, Index count) {
    prefetch(weights + row);
    const Vector loaded = load_partial(weights + row, count);
    const Vector w = xsimd::select(xsimd::abs(loaded) > limit, Vector(0), loaded), scaled = w * scale;
    sum += w;
    squares += scaled * scaled;
    negative_sum += xsimd::min(w, Vector(0));
    n_negative += mask_to_ones(w < 0.0);
    n_nonzero += mask_to_ones(w != 0.0);
    const Vector repeated = load_partial(weights + row, count, weights[row]);
    low = xsimd::min(low, repeated);
    high = xsimd::max(high, repeated);
  });
  sums.sum += xsimd::reduce_add(sum);
  sums.squares += xsimd::reduce_add(squares);
  sums.negative_sum += xsimd::reduce_add(negative_sum);
  sums.min = xsimd::reduce_min(low);
  sums.max = xsimd::reduce_max(high);
  sums.n_negative += xsimd::reduce_add(n_negative);
  sums.n_zero += static_cast<double>(n_rows) - xsimd::reduce_add(n_nonzero);
}

void clip_weights(const double* weights, Index n_rows, double cap, double* out, ClippedTotals& removed) {
  Vector n_clipped(0), excess(0);
  for_each_vector(n_rows, [&](Index row, Index count) {
    const Vector w = load_partial(weights + row, count);
    prefetch(weights + row);
    const Vector clipped = xsimd::max(xsimd::min(w, Vector(cap)), Vector(-cap));
    n_clipped += mask_to_ones(w != clipped);
    excess += w - clipped;
    store_partial(clipped, count, out + row);
  });
  removed.n_rows += xsimd::reduce_add(n_clipped);
  removed.weight += xsimd::reduce_add(excess);
}

Index select_above(const double* weights, Index n_rows, double threshold, double* out) {
  Index n_selected = 0;
  for_each_vector(n_rows, [&](Index row, Index count) {
    prefetch(weights + row);
    const auto above = (xsimd::abs(load_partial(weights + row, count)) > threshold).mask();
    if (!above) return;
    for (Index lane = 0; lane < count; ++lane) {
      out[n_selected] = weights[row + lane];
      n_selected += above >> lane & 1;
    }
  });
  return n_selected;
}

}  // namespace

const WeightKernels weight_kernels{summarize_weights, clip_weights, select_above};

}  // namespace steelyard::STEELYARD_ISA
