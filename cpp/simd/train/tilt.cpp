#include "simd/train/tilt.hpp"

#include "simd/vectors.hpp"

namespace steelyard::STEELYARD_ISA {
namespace {

constexpr double max_tilt = 200;               // the square of its exponential can still be summed
constexpr double capped_curvature = 0x1p-100;  // curvature over slope, above the cap

void evaluate_term(TiltTerm term, Index n_rows, double* values) {
  const Vector zero(0), one(1), center(term.center), inverse(1 / term.scale), low(term.low), high(term.high);
  const auto replace = [&](auto transform) {
    for_each_vector(n_rows, [&](Index first, Index count) {
      store_partial(transform(load_partial(values + first, count)), count, values + first);
    });
  };
  if (!term.is_indicator) {
    replace([&](Vector x) {
      return xsimd::select(xsimd::abs(x) < infinity, xsimd::clip((x - center) * inverse, low, high), zero);
    });
  } else if (term.center == term.center) {
    replace([&](Vector x) { return xsimd::select(x == center, one, zero); });
  } else {
    replace([&](Vector x) { return xsimd::select(xsimd::abs(x) < infinity, zero, one); });
  }
}

TiltSums apply_tilt(double* tilts, double* ratios, double* weights, double unit, double cap, Index n_rows) {
  Vector loss(0), squares(0);
  for_each_vector(n_rows, [&](Index first, Index count) {
    const Vector t = xsimd::clip(load_partial(tilts + first, count), Vector(-max_tilt), Vector(max_tilt));
    const Vector uncapped = load_partial(ratios + first, count) * xsimd::exp(t),
                 ratio = xsimd::min(uncapped, Vector(cap));
    const Vector slope = load_partial(weights + first, count) * unit * ratio;
    const auto is_capped = uncapped > cap;
    loss += slope;
    if (xsimd::any(is_capped)) loss += slope * xsimd::log(xsimd::max(uncapped / cap, Vector(1)));
    squares += slope * slope;
    store_partial(ratio, count, ratios + first);
    store_partial(xsimd::select(is_capped, slope * capped_curvature, slope), count, weights + first);
    store_partial(xsimd::select(is_capped, Vector(1 / capped_curvature), Vector(1)), count, tilts + first);
  });
  return {xsimd::reduce_add(loss), xsimd::reduce_add(squares)};
}

TermMoments sum_moments(const double* values, const double* tilts, const double* weights, Index n_rows) {
  Vector gradient(0), curvature(0);
  for_each_vector(n_rows, [&](Index first, Index count) {
    const Vector value = load_partial(values + first, count), weighted = value * load_partial(weights + first, count);
    gradient += weighted * load_partial(tilts + first, count);
    curvature += weighted * value;
  });
  return {xsimd::reduce_add(gradient), xsimd::reduce_add(curvature)};
}

}  // namespace

const TiltKernels tilt_kernels{evaluate_term, apply_tilt, sum_moments};

}  // namespace steelyard::STEELYARD_ISA
