#include "simd/closure.hpp"

#include <cfloat>
#include <cstring>

#include "simd/doubles.hpp"

namespace steelyard::STEELYARD_ISA {
namespace {

using Floats = xsimd::batch<float>;

void make_keys(const double* x, Index n_rows, double center, double scale, std::uint32_t* __restrict key,
               double* offset) {
  double scaled[closure_block];
  for (Index i = 0; i < n_rows; i += width) {
    const Vector value = Vector::load_unaligned(x + i);
    const auto finite = xsimd::abs(value) <= Vector(DBL_MAX);
    const Vector shifted = xsimd::select(finite, value - center, Vector(0.0));
    shifted.store_unaligned(offset + i);
    const Vector bounded = xsimd::min(xsimd::max(shifted * scale, Vector(-FLT_MAX)), Vector(FLT_MAX));
    xsimd::select(finite, bounded, value).store_unaligned(scaled + i);
  }
  for (Index i = 0; i < n_rows; ++i) {
    const float narrow = static_cast<float>(scaled[i]) + 0.0f;  // -0 becomes +0, so that both have the same key
    std::uint32_t bits;
    std::memcpy(&bits, &narrow, sizeof bits);
    const std::uint32_t nan = 0u - ((bits & 0x7FFFFFFFu) > 0x7F800000u);
    key[i] = (bits ^ ((0u - (bits >> 31)) | 0x80000000u)) | nan;
  }
}

void find_buckets(const std::uint32_t* key, Index n_rows, const KeyCell* cells, std::uint16_t* __restrict bucket) {
  for (Index i = 0; i < n_rows; ++i) {
    const KeyCell cell = cells[key[i] >> cell_shift];
    const std::uint32_t cell_offset = (key[i] >> (cell_shift - 16)) & 0xFFFFu;
    bucket[i] = static_cast<std::uint16_t>(cell.first_bucket + ((cell_offset * cell.n_buckets) >> 16));
  }
}

template <int K>
void fill(const std::uint16_t* bucket, const double* x, const double* offset, const double* weights, Index n_rows,
          Slot* __restrict table, double* second) {
  double squares[K] = {};
  for (Index i = 0; i < n_rows; ++i) {
    Slot* slots = table + Index{bucket[i]} * (K + 1);
    Extent& extent = slots[0].extent;
    extent.low = extent.low < x[i] ? extent.low : x[i];
    extent.high = extent.high > x[i] ? extent.high : x[i];
    extent.count += 1;
    for (int k = 0; k < K; ++k) {
      const double w = weights[k * closure_block + i], moment = w * offset[i];
      Sums& sums = slots[k + 1].sums;
      sums.weight += w;
      sums.magnitude += w > -w ? w : -w;
      sums.square += w * w;
      sums.moment += moment;
      squares[k] += moment * offset[i];
    }
  }
  for (int k = 0; k < K; ++k) second[k] += squares[k];
}

void compute_bridge_maxima(const Bridge& bridge, const float* multipliers, Index n_groups, float* maxima) {
  constexpr Index lanes = Floats::size, ways = 4;  // independent sums hide the latency of an addition
  for (Index replicate = 0; replicate < n_groups * replicates_per_group; replicate += ways * lanes) {
    const float* noise = multipliers + replicate / replicates_per_group * max_bridge_steps * replicates_per_group +
                         replicate % replicates_per_group;
    const auto add_step = [&](Floats sum, Index k, Index way) {
      return xsimd::fma(Floats::load_unaligned(noise + k * replicates_per_group + way * lanes),
                        Floats(bridge.step_std[k]), sum);
    };
    Floats total[ways], sum[ways], largest[ways];
    for (Index way = 0; way < ways; ++way) total[way] = sum[way] = largest[way] = Floats(0.0f);
    for (Index k = 0; k < bridge.n_steps; ++k) {
      for (Index way = 0; way < ways; ++way) total[way] = add_step(total[way], k, way);
    }
    for (Index k = 0; k < bridge.n_steps; ++k) {
      for (Index way = 0; way < ways; ++way) {
        sum[way] = add_step(sum[way], k, way);
        const Floats deviation = xsimd::fnma(total[way], Floats(bridge.cdf[k]), sum[way]);
        largest[way] = xsimd::max(largest[way], xsimd::abs(deviation) + bridge.correction[k]);
      }
    }
    for (Index way = 0; way < ways; ++way) largest[way].store_unaligned(maxima + replicate + way * lanes);
  }
}

int count_at_least(const float* values, Index n_values, float level) {
  int count = 0;
  for (Index i = 0; i < n_values; ++i) count += values[i] >= level;
  return count;
}

}  // namespace

const ClosureKernels closure_kernels{
    make_keys, find_buckets, {fill<1>, fill<2>, fill<3>}, compute_bridge_maxima, count_at_least};

}  // namespace steelyard::STEELYARD_ISA
