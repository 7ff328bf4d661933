#include "simd/forest.hpp"

#include <cstring>

#include "simd/search.hpp"

namespace steelyard::STEELYARD_ISA {
namespace {

using Bits = xsimd::batch<std::uint32_t>;
constexpr int words = Bits::size;
constexpr int set_words = model_block_rows / 32;

// Records a vector's outcomes in a row set. Vectors must come in order, since narrow ones share a byte.
template <class T>
void store_outcomes(xsimd::batch_bool<T> outcomes, Index first, int vector, RowSet& set) {
  constexpr int lanes = Lanes<T>::size;
  const auto mask = static_cast<std::uint16_t>(outcomes.mask());
  unsigned char* const bytes = reinterpret_cast<unsigned char*>(set.words) + (first >> 3) + vector * lanes / 8;
  if constexpr (lanes >= 8) {
    std::memcpy(bytes, &mask, lanes / 8);
  } else {
    const int shift = vector * lanes % 8;
    *bytes = static_cast<unsigned char>((shift ? *bytes : 0) | mask << shift);
  }
}

// Rounding is monotonic, so a search in float32, with twice the lanes, is exact unless it meets an equal cut.
bool bin_column(const Search& cuts, const double* x, Index n_rows, RowSet* out) {
  const int depth = cuts.depth;
  xsimd::batch_bool<float> any_nan(false);
  for (Index first = 0; first < n_rows; first += search_rows) {
    alignas(64) float rounded[search_rows];
    for (int i = 0; i < search_rows; ++i) rounded[i] = static_cast<float>(x[first + i]);
    for (int v = 0; v < search_vectors<float>; ++v) {
      const auto is_nan = xsimd::isnan(Lanes<float>::load_aligned(rounded + v * words));
      store_outcomes(is_nan, first, v, out[depth]);
      any_nan = any_nan | is_nan;
    }
    xsimd::batch_bool<float> distinct(true);
    Path<float> paths[search_vectors<float>];
    search(cuts.rounded_cuts, depth, rounded, paths, [&](int step, int v, auto value, auto cut) {
      store_outcomes(value >= cut, first, v, out[step]);
      distinct = distinct & (value != cut);
    });
    if (xsimd::all(distinct)) continue;
    Path<double> exact_paths[search_vectors<double>];
    search(cuts.cuts, depth, x + first, exact_paths,
           [&](int step, int v, auto value, auto cut) { store_outcomes(value >= cut, first, v, out[step]); });
  }
  return xsimd::any(any_nan);
}

Bits read_wire(const RowSet* wires, Wire wire, int word) {
  return Bits::load_aligned(reinterpret_cast<const std::uint32_t*>(reinterpret_cast<const char*>(wires) + wire) + word);
}

Bits select_bits(Bits condition, Bits if_set, Bits if_clear) {
#ifdef __AVX512F__
  return _mm512_ternarylogic_epi32(condition, if_set, if_clear, 0xCA);
#else
  return ((if_set ^ if_clear) & condition) ^ if_clear;
#endif
}

void run_gates(const Gate* gates, Index n_gates, const RowSet* wires, RowSet* out) {
#pragma GCC unroll 4
  for (Index g = 0; g < n_gates; ++g) {
    const Gate gate = gates[g];
    for (int w = 0; w < set_words; w += words) {
      select_bits(read_wire(wires, gate.condition, w), read_wire(wires, gate.if_set, w),
                  read_wire(wires, gate.if_clear, w))
          .store_aligned(out[g].words + w);
    }
  }
}

template <int Count>
[[gnu::always_inline]] inline Bits compute_parity(const RowSet* wires, const Wire* list, int word) {
  if constexpr (Count == 1) {
    return read_wire(wires, *list, word);
  } else {
    return compute_parity<Count / 2>(wires, list, word) ^ compute_parity<Count / 2>(wires, list + Count / 2, word);
  }
}

// Transposes five bits of each row into the low bits of a byte. The three above them are unspecified.
void find_leaves(const Lookup* lookups, Index n_lookups, const RowSet* wires, LeafIndices* out) {
  const Bits ones(0x55555555), twos(0x33333333), fours(0x0F0F0F0F);
  for (Index k = 0; k < n_lookups; ++k) {
    const Wire* list = lookups[k].wires;
    for (int w = 0; w < set_words; w += words) {
      const Bits b0 = compute_parity<16>(wires, list, w), b1 = compute_parity<8>(wires, list + 16, w);
      const Bits b2 = compute_parity<4>(wires, list + 24, w), b3 = compute_parity<2>(wires, list + 28, w);
      const Bits b4 = read_wire(wires, list[30], w);
      const Bits low[2] = {select_bits(ones, b0, b1 << 1), select_bits(ones, b0 >> 1, b1)};
      const Bits high[2] = {select_bits(ones, b2, b3 << 1), select_bits(ones, b2 >> 1, b3)};
#pragma GCC unroll 4
      for (int s = 0; s < 4; ++s) {
        const Bits nibbles =
            s < 2 ? select_bits(twos, low[s], high[s] << 2) : select_bits(twos, low[s - 2] >> 2, high[s - 2]);
        select_bits(fours, nibbles, b4 << (4 - s)).store_aligned(out[k].sets[s].words + w);
        select_bits(fours, nibbles >> 4, b4 >> s).store_aligned(out[k].sets[s + 4].words + w);
      }
    }
  }
}

// table[index % 32].
[[gnu::always_inline]] inline Bits look_up_leaves(const std::uint32_t* table, Bits index) {
#if defined(__AVX2__)
  // The permutes move bits and ignore the top of the index.
  const auto values =
      look_up_vector<lookup_bits>(reinterpret_cast<const float*>(table), xsimd::bitwise_cast<std::int32_t>(index));
  return xsimd::bitwise_cast<std::uint32_t>(values);
#elif defined(__aarch64__)
  const auto* bytes = reinterpret_cast<const std::uint8_t*>(table);
  const uint8x16_t at = vreinterpretq_u8_u32((index & Bits(31)) * Bits(0x04040404) + Bits(0x03020100));
  const uint8x16_t low = vqtbl4q_u8(vld1q_u8_x4(bytes), at);
  return vreinterpretq_u32_u8(vqtbx4q_u8(low, vld1q_u8_x4(bytes + 64), vsubq_u8(at, vdupq_n_u8(64))));
#else
  return Bits::gather(table, index & Bits(31));
#endif
}

void add_leaves(const LeafIndices* indices, const std::uint32_t* tables, Index n_lookups, LeafSums& total) {
  constexpr int sets = words == 16 ? 4 : 1;  // whose sums stay in registers
  for (int w = 0; w < set_words; w += words) {
    for (int first = 0; first < 8; first += sets) {
      Bits sums[4 * sets];
      const auto get_sums_pointer = [&](int i) { return total.sums[8 * (i % 4) + first + i / 4] + w; };
#pragma GCC unroll 16
      for (int i = 0; i < 4 * sets; ++i) sums[i] = Bits::load_aligned(get_sums_pointer(i));
      for (Index k = 0; k < n_lookups; ++k) {
#pragma GCC unroll 16
        for (int i = 0; i < 4 * sets; ++i) {
          const Bits bytes = Bits::load_aligned(indices[k].sets[first + i / 4].words + w);
          sums[i] += look_up_leaves(tables + k * lookup_size, bytes >> (8 * (i % 4)));
        }
      }
#pragma GCC unroll 16
      for (int i = 0; i < 4 * sets; ++i) sums[i].store_aligned(get_sums_pointer(i));
    }
  }
}

}  // namespace

const ForestKernels forest_kernels{bin_column, run_gates, find_leaves, add_leaves};

}  // namespace steelyard::STEELYARD_ISA
