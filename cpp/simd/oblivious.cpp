#include "simd/oblivious.hpp"

#include "simd/search.hpp"

namespace steelyard::STEELYARD_ISA {
namespace {

using Bytes = xsimd::batch<std::int8_t>;
using Words = xsimd::batch<std::uint16_t>;

// Finds the bins of `search_rows` values. Returns whether every value differs from the cuts that it was compared with.
template <class T>
[[gnu::always_inline]] inline bool bin_tile(const T* cuts, int depth, int nan_bin, const T* values, std::int8_t* out) {
  using Integer = xsimd::as_integer_t<T>;
  constexpr int lanes = Lanes<T>::size;
  xsimd::batch_bool<T> distinct(true);
  Path<T> paths[search_vectors<T>], bins[search_vectors<T>];
  for (auto& bin : bins) bin = 0;
  search(cuts, depth, values, paths, [&](int, int v, auto value, auto cut) {
    bins[v] = xsimd::incr_if(bins[v] + bins[v], xsimd::batch_bool_cast<Integer>(value >= cut));
    distinct = distinct & (value != cut);
  });
  alignas(64) Integer wide[search_rows];
  for (int v = 0; v < search_vectors<T>; ++v) {
    const auto is_nan = xsimd::batch_bool_cast<Integer>(xsimd::isnan(Lanes<T>::load_aligned(values + v * lanes)));
    xsimd::select(is_nan, Path<T>(nan_bin), bins[v]).store_aligned(wide + v * lanes);
  }
  for (int i = 0; i < search_rows; ++i) out[i] = static_cast<std::int8_t>(wide[i] - byte_bias);
  return xsimd::all(distinct);
}

// Rounding is monotonic, so a search in float32, with twice the lanes, is exact unless it meets an equal cut.
void bin_column(const Search& cuts, int nan_bin, const double* x, Index n_rows, std::int8_t* bins) {
  for (Index first = 0; first < n_rows; first += search_rows) {
    alignas(64) float rounded[search_rows];
    for (int i = 0; i < search_rows; ++i) rounded[i] = static_cast<float>(x[first + i]);
    if (!bin_tile(cuts.rounded_cuts, cuts.depth, nan_bin, rounded, bins + first)) {
      bin_tile(cuts.cuts, cuts.depth, nan_bin, x + first, bins + first);
    }
  }
}

// The number of index bits that one `shuffle_bytes` resolves.
#ifdef __AVX2__
constexpr int shuffle_bits = 4;
#else
constexpr int shuffle_bits = max_oblivious_depth;
#endif

// table[index], for a table of 2^shuffle_bits bytes.
[[gnu::always_inline]] inline Bytes shuffle_bytes(const std::uint8_t* table, Bytes index) {
#if defined(__AVX512BW__)
  return _mm512_shuffle_epi8(_mm512_broadcast_i32x4(_mm_loadu_si128(reinterpret_cast<const __m128i*>(table))), index);
#elif defined(__AVX2__)
  return _mm256_shuffle_epi8(_mm256_broadcastsi128_si256(_mm_loadu_si128(reinterpret_cast<const __m128i*>(table))),
                             index);
#elif defined(__aarch64__)
  return vreinterpretq_s8_u8(vqtbl4q_u8(vld1q_u8_x4(table), vreinterpretq_u8_s8(index)));
#else
  alignas(64) std::int8_t bytes[Bytes::size];
  index.store_aligned(bytes);
  for (std::int8_t& byte : bytes) byte = static_cast<std::int8_t>(table[byte]);
  return Bytes::load_aligned(bytes);
#endif
}

// Returns the leaves of the first `Levels` levels. `is_set(level)` gives the rows whose index has that bit.
template <int Levels>
[[gnu::always_inline]] inline Bytes look_up_leaves(const std::uint8_t* leaves, const auto& is_set) {
  if constexpr (Levels > shuffle_bits) {
    return xsimd::select(is_set(Levels - 1), look_up_leaves<Levels - 1>(leaves + (1 << (Levels - 1)), is_set),
                         look_up_leaves<Levels - 1>(leaves, is_set));
  } else {
    Bytes index = xsimd::select(is_set(Levels - 1), Bytes(Levels > 1 ? 2 : 1), Bytes(0));
#pragma GCC unroll 8
    for (int level = Levels - 2; level >= 0; --level) {
      index = xsimd::incr_if(level == Levels - 2 ? index : index + index, is_set(level));
    }
    return shuffle_bytes(leaves, index);
  }
}

// The 16-bit sums of the leaves of rows 2 i and 2 i + 1. `both` is even + 256 odd, modulo 2^16.
struct alignas(64) PairSums {
  std::uint16_t both[model_block_rows / 2], odd[model_block_rows / 2];
};

constexpr Index max_pair_sum_trees = 256;

template <int Depth>
void add_tree(const ObliviousTree& __restrict tree, const std::int8_t* __restrict bins, Index n_rows,
              PairSums& __restrict sums) {
  const std::int8_t* columns[Depth];
  Bytes last_bins[Depth];
#pragma GCC unroll 8
  for (int level = 0; level < Depth; ++level) {
    columns[level] = bins + tree.offset[level];
    last_bins[level] = tree.last_bin[level];
  }
  for (Index row = 0; row < n_rows; row += Bytes::size) {
    const auto is_set = [&](int level) { return Bytes::load_aligned(columns[level] + row) > last_bins[level]; };
    const Words pairs = xsimd::bitwise_cast<std::uint16_t>(look_up_leaves<Depth>(tree.leaves, is_set));
    (Words::load_aligned(sums.both + row / 2) + pairs).store_aligned(sums.both + row / 2);
    (Words::load_aligned(sums.odd + row / 2) + (pairs >> 8)).store_aligned(sums.odd + row / 2);
  }
}

template <int Depth = max_oblivious_depth>
void sum_trees(const ObliviousTree* trees, Index n_trees, int depth, const std::int8_t* bins, Index n_rows,
               double* out) {
  if constexpr (Depth > 1) {
    if (depth < Depth) return sum_trees<Depth - 1>(trees, n_trees, depth, bins, n_rows, out);
  }
  const Index n_pairs = (n_rows + 1) / 2;
  std::int32_t totals[model_block_rows];
  for (Index i = 0; i < 2 * n_pairs; ++i) totals[i] = static_cast<std::int32_t>(-byte_bias * n_trees);
  for (Index first = 0; first < n_trees; first += max_pair_sum_trees) {
    PairSums sums{};
    const Index end = first + max_pair_sum_trees < n_trees ? first + max_pair_sum_trees : n_trees;
    for (Index t = first; t < end; ++t) add_tree<Depth>(trees[t], bins, n_rows, sums);
    for (Index i = 0; i < n_pairs; ++i) {
      totals[2 * i] += static_cast<std::uint16_t>(sums.both[i] - (sums.odd[i] << 8));
      totals[2 * i + 1] += sums.odd[i];
    }
  }
  for (Index i = 0; i < n_rows; ++i) out[i] = totals[i];
}

}  // namespace

const ObliviousKernels oblivious_kernels{bin_column, sum_trees<>};

}  // namespace steelyard::STEELYARD_ISA
