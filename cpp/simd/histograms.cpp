#include "simd/histograms.hpp"

#include <cstring>

#include "simd/search.hpp"
#include "simd/vectors.hpp"

namespace steelyard::STEELYARD_ISA {
namespace {

constexpr double slot_bytes = sizeof(BinSums);

// Writes the slots of one vector, given how many lower edges are at or below each value.
struct SlotWriter {
  Vector high, overflow, missing, origin;

  SlotWriter(const BinAxis& axis, Index first_slot)
      : high(axis.high), overflow(axis.n_bins + 1.0), missing(axis.n_bins + 2.0), origin(first_slot * slot_bytes) {}

  void operator()(Vector x, Vector n_edges, std::uint32_t* out) const {
    const Vector slot = xsimd::select(xsimd::isnan(x), missing, xsimd::select(x > high, overflow, n_edges));
    double bytes[width];
    xsimd::fma(slot, Vector(slot_bytes), origin).store_unaligned(bytes);
    for (Index lane = 0; lane < width; ++lane) out[lane] = static_cast<std::int32_t>(bytes[lane]);
  }
};

using Words = xsimd::batch<std::int32_t>;

// The low (0) or high (1) words of the doubles in two vectors, in an order that `restore_order` undoes.
template <int half>
Words extract_words(Vector a, Vector b) {
  const auto x = xsimd::bitwise_cast<float>(a), y = xsimd::bitwise_cast<float>(b);
  using Floats = xsimd::batch<float>;
#if XSIMD_WITH_AVX512F
  const Floats picked = _mm512_shuffle_ps(x, y, half ? 0xdd : 0x88);
#elif XSIMD_WITH_AVX2
  const Floats picked = _mm256_shuffle_ps(x, y, half ? 0xdd : 0x88);
#else
  const Floats picked = xsimd::shuffle(
      x, y, xsimd::batch_constant<std::uint32_t, Floats::arch_type, half, 2 + half, 4 + half, 6 + half>());
#endif
  return xsimd::bitwise_cast<std::int32_t>(picked);
}

Words restore_order(Words words) {
#if XSIMD_WITH_AVX512F
  return _mm512_permutexvar_epi64(_mm512_setr_epi64(0, 2, 4, 6, 1, 3, 5, 7), words);
#elif XSIMD_WITH_AVX2
  return _mm256_permute4x64_epi64(words, 0xd8);
#else
  return words;
#endif
}

// Adding 1.5 * 2^20 to a position on the axis leaves its bin in the high word of the double and its fraction in the low
// word, within a few units. Returns false if a value is too close to an edge for this precision.
[[gnu::flatten]] bool find_in_fixed_point(const BinAxis& axis, const double* values, Index n_rows, Index first_slot,
                                          std::uint32_t* slots) {
  constexpr double shift = 0x1.8p20, max_position = 0x1p18;
  constexpr std::int32_t underflow = 0x41380000, edge_margin = 16;  // the high word of `shift`; units of 2^-32 bins
  const double scale = axis.per_step, offset = shift + 1 + edge_margin * 0x1p-32 - axis.low * scale;
  if (axis.low * scale < -max_position || axis.high * scale > max_position || axis.n_bins > max_position) return false;
  const Words overflow(underflow + static_cast<std::int32_t>(axis.n_bins) + 1);
  const Words origin(static_cast<std::int32_t>(first_slot) - underflow);
  xsimd::batch<std::uint32_t> nearest(~0u);
  const auto find = [&](Index row, Vector first, Vector second) {
    const Vector a = xsimd::fma(first, Vector(scale), Vector(offset)),
                 b = xsimd::fma(second, Vector(scale), Vector(offset));
    const Words word = extract_words<1>(a, b), slot = xsimd::min(xsimd::max(word, Words(underflow)), overflow);
    const Words distance = xsimd::select(slot == word, extract_words<0>(a, b), Words(-1));
    nearest = xsimd::min(nearest, xsimd::bitwise_cast<std::uint32_t>(distance));
    const Words result = xsimd::select((word & Words(0x7fffffff)) > Words(0x7ff00000), overflow + 1, slot);  // NaN
    static_assert(sizeof(BinSums) == 1 << 4);
    xsimd::bitwise_cast<std::uint32_t>(restore_order((result + origin) << 4)).store_unaligned(slots + row);
  };
  Index row = 0;
  for (; row + 2 * width <= n_rows; row += 2 * width)
    find(row, load_full(values + row), load_full(values + row + width));
  for (; row < n_rows; row += width) {
    find(row, load_partial(values + row, n_rows - row < width ? n_rows - row : width, infinity), infinity);
  }
  return xsimd::all(nearest > 2u * edge_margin);
}

// The nearest edge is found by arithmetic, and then compared with the value, so rounding never assigns a wrong bin.
void find_regular(const BinAxis& axis, const double* values, Index n_rows, SlotWriter write, std::uint32_t* slots) {
  const Vector low(axis.low), step(axis.step), per_step(axis.per_step), last(axis.n_bins - 1.0);
  for_each_vector(n_rows, [&](Index row, Index count) {
    const Vector x = load_partial(values + row, count);
    const Vector position = xsimd::min(xsimd::max((x - low) * per_step, Vector(0)), last);
    const Vector edge = (position + integer_shift) - integer_shift;
    write(x, xsimd::select(x >= edge * step + low, edge + 1.0, edge), slots + row);
  });
}

void find_by_search(const BinAxis& axis, const double* values, Index n_rows, SlotWriter write, std::uint32_t* slots) {
  static_assert(histogram_rows % search_rows == 0);
  for (Index row = 0; row < n_rows; row += search_rows) {
    alignas(64) double x[search_rows];
    for (Index i = 0; i < search_rows; ++i) x[i] = row + i < n_rows ? values[row + i] : 0;
    Path<double> paths[search_vectors<double>];
    Vector n_edges[search_vectors<double>];
    search(axis.lower_edges.cuts, axis.lower_edges.depth, x, paths, [](auto...) {});
    look_up(axis.slot_by_path, axis.lower_edges.depth, paths, n_edges);
    for (Index v = 0; v < search_vectors<double>; ++v) {
      write(Vector::load_aligned(x + v * width), n_edges[v], slots + row + v * width);
    }
  }
}

void find_slots(const BinAxis& axis, const double* values, Index n_rows, Index first_slot, std::uint32_t* slots) {
  if (axis.step > 0 && find_in_fixed_point(axis, values, n_rows, first_slot, slots)) return;
  (axis.step > 0 ? find_regular : find_by_search)(axis, values, n_rows, SlotWriter(axis, first_slot), slots);
}

void square_weights(const double* weights, Index n_rows, BinSums* rows) {
  for_each_vector(n_rows, [&](Index row, Index count) {
    const Vector w = load_partial(weights + row, count);
    prefetch(weights + row);
    double* const out = reinterpret_cast<double*>(rows + row);
    xsimd::zip_lo(w, w * w).store_unaligned(out);
    xsimd::zip_hi(w, w * w).store_unaligned(out + width);
  });
}

// Columns are interleaved, so that two additions to one bin are seldom close enough to stall. This loop leaves the
// memory bus idle, so it also prefetches the next rows.
template <int n_columns>
void add_columns(const std::uint32_t* slots, const BinSums* rows, Index n_rows, BinSums* sums, PrefetchRange upcoming) {
  using Pair = xsimd::make_sized_batch_t<double, 2>;
  const auto add_to = [sums](std::uint32_t slot, Pair pair) {
    double* const bin = reinterpret_cast<double*>(reinterpret_cast<char*>(sums) + slot);
    (Pair::load_aligned(bin) + pair).store_aligned(bin);
  };
  Index row = 0;
  for (; row + 8 <= n_rows; row += 8) {
    for (int c = 0; c < n_columns; ++c) prefetch(reinterpret_cast<const void*>(upcoming.start[c]), row * upcoming.step);
#pragma GCC unroll 4
    for (Index i = 0; i < 8; i += 2) {
      std::uint64_t two_slots[n_columns];  // one load for two rows; every supported processor is little-endian
      for (int c = 0; c < n_columns; ++c) std::memcpy(&two_slots[c], slots + c * histogram_pitch + row + i, 8);
      for (int half = 0; half < 2; ++half) {
        const Pair pair = Pair::load_aligned(&rows[row + i + half].weights);
        for (int c = 0; c < n_columns; ++c) add_to(static_cast<std::uint32_t>(two_slots[c] >> 32 * half), pair);
      }
    }
  }
  for (; row < n_rows; ++row) {
    for (int c = 0; c < n_columns; ++c)
      add_to(slots[c * histogram_pitch + row], Pair::load_aligned(&rows[row].weights));
  }
}

void add_to_bins(const std::uint32_t* slots, Index n_columns, const BinSums* rows, Index n_rows, BinSums* sums,
                 PrefetchRange upcoming) {
  constexpr decltype(&add_columns<1>) by_count[] = {add_columns<1>, add_columns<2>, add_columns<3>, add_columns<4>,
                                                    add_columns<5>, add_columns<6>, add_columns<7>, add_columns<8>};
  while (n_columns > 0) {
    const Index count = n_columns <= 8 ? n_columns : n_columns < 16 ? n_columns / 2 : 8;
    by_count[count - 1](slots, rows, n_rows, sums, upcoming);
    slots += count * histogram_pitch;
    upcoming.start += count;
    n_columns -= count;
  }
}

void widen_range(const double* values, Index n_rows, double* range, PrefetchRange upcoming) {
  Vector low(range[0]), high(range[1]);
  for_each_vector(n_rows, [&](Index row, Index count) {
    const Vector x = load_partial(values + row, count, infinity);
    prefetch(reinterpret_cast<const void*>(*upcoming.start), row * upcoming.step);
    const auto finite = xsimd::abs(x) < infinity;
    low = xsimd::min(low, xsimd::select(finite, x, Vector(infinity)));
    high = xsimd::max(high, xsimd::select(finite, x, Vector(-infinity)));
  });
  range[0] = xsimd::reduce_min(low);
  range[1] = xsimd::reduce_max(high);
}

}  // namespace

const HistogramKernels histogram_kernels{find_slots, square_weights, add_to_bins, widen_range};

}  // namespace steelyard::STEELYARD_ISA
