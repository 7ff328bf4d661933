// The smooth activation, for training and for evaluation. For the sources in this directory only.
#pragma once

#include "simd/doubles.hpp"

namespace steelyard::STEELYARD_ISA {

// 1 / sqrt(x) for finite x > 0, within 3e-7 in float32. On x86 that is the processor's estimate and one Newton step.
template <class T>
XSIMD_INLINE xsimd::batch<T> compute_inverse_sqrt(xsimd::batch<T> x) {
  using Lanes = xsimd::batch<T>;
  if constexpr (XSIMD_WITH_SSE2 && sizeof(T) == 4) {
    const Lanes estimate = xsimd::rsqrt(x);
    return estimate * xsimd::fnma(x * estimate, estimate * T(0.5), Lanes(1.5));
  } else {
    return Lanes(1) / xsimd::sqrt(x);
  }
}

// z (1 + s) / 2 with s = z / sqrt(1 + z^2): a rectifier with a smooth corner, at a tenth of the cost of an exponential.
template <class T>
struct SmoothActivation {
  using Lanes = xsimd::batch<T>;

  XSIMD_INLINE explicit SmoothActivation(Lanes z) {
    const Lanes root = compute_inverse_sqrt(xsimd::fma(z, z, Lanes(1))), half_s = z * root * T(0.5),
                gate = half_s + T(0.5);
    value = z * gate;
    slope = xsimd::fma(half_s * root, root, gate);
  }

  Lanes value, slope;
};

}  // namespace steelyard::STEELYARD_ISA
