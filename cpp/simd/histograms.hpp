// Binning a block of values, and adding weights to the bins.
#pragma once

#include <cstdint>

#include "simd/model.hpp"

namespace steelyard {

// Slot 0 is the underflow, slots 1 to n_bins are the bins, and the overflow and the missing values follow. A bin
// includes its lower edge, and the last bin also its upper edge.
struct BinAxis {
  Index n_bins;
  double low;
  double high;
  double step;  // if positive, edge i is exactly i * step + low
  double per_step;
  // For any other edges:
  Search lower_edges;
  const double* slot_by_path;
};

struct alignas(16) BinSums {
  double weights;
  double squares;
};

// Memory to prefetch while the bins are updated: for column c and row i, the byte at start[c] + i * step.
struct PrefetchRange {
  const std::uintptr_t* start;
  Index step;
};

// The kernels take at most this many rows, and may write slots and row sums up to the pitch.
inline constexpr Index histogram_rows = 512;
inline constexpr Index histogram_pitch = histogram_rows + 16;

struct HistogramKernels {
  // Writes each value's slot plus `first_slot`, as an offset in bytes into an array of BinSums.
  void (*find_slots)(const BinAxis& axis, const double* values, Index n_rows, Index first_slot, std::uint32_t* slots);
  // Writes each weight beside its square.
  void (*square_weights)(const double* weights, Index n_rows, BinSums* rows);
  // Adds row i to the slot at slots[c * histogram_pitch + i], for each column c.
  void (*add_to_bins)(const std::uint32_t* slots, Index n_columns, const BinSums* rows, Index n_rows, BinSums* sums,
                      PrefetchRange upcoming);
  // Widens range[0] and range[1] to the minimum and maximum finite value.
  void (*widen_range)(const double* values, Index n_rows, double* range, PrefetchRange upcoming);
};

STEELYARD_DECLARE_KERNELS(HistogramKernels, histogram_kernels)

}  // namespace steelyard
