// A vector of doubles, for the sources in this directory only.
#pragma once

// GCC 12 reports the undefined operands in its AVX-512 header as uninitialized variables (bug 105593).
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wuninitialized"
#ifndef __clang__
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif
#include <xsimd/xsimd.hpp>
#pragma GCC diagnostic pop

#include "simd/columns.hpp"

namespace steelyard::STEELYARD_ISA {

using Vector = xsimd::batch<double>;
constexpr Index width = Vector::size;
constexpr bool has_32_registers = XSIMD_WITH_AVX512F || XSIMD_WITH_NEON64;

}  // namespace steelyard::STEELYARD_ISA
