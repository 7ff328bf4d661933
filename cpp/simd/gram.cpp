#include "simd/gram.hpp"

#include <cstdint>

#include "simd/doubles.hpp"

namespace steelyard::STEELYARD_ISA {
namespace {

// A tile's sums, its left operands and one right operand fit the vector registers.
constexpr int tile = has_32_registers ? 5 : 3;
static_assert(tile <= scratch_columns);

// Distributes the prefetches of upcoming rows over the steps of a panel's loops.
class Prefetcher {
 public:
  Prefetcher(PrefetchRows upcoming, Index n_steps) : upcoming_(upcoming) {
    Index bytes = 0;
    for (Index c = 0; c < upcoming.n_columns; ++c) bytes += upcoming.count * upcoming.columns[c].stride;
    lines_per_step_ = bytes / (line * n_steps) + 1;
  }

  XSIMD_INLINE void step() {
    if (remaining_bytes_ <= 0) {
      if (upcoming_.n_columns == 0) return;
      const Column& column = upcoming_.columns[--upcoming_.n_columns];
      address_ = reinterpret_cast<std::uintptr_t>(column.data + upcoming_.first * column.stride);
      remaining_bytes_ = upcoming_.count * column.stride;
    }
    for (Index i = 0; i < lines_per_step_; ++i, address_ += line, remaining_bytes_ -= line) {
#ifdef __GNUC__
      __builtin_prefetch(reinterpret_cast<const void*>(address_), 0, 2);
#endif
    }
  }

 private:
  static constexpr Index line = 64;
  PrefetchRows upcoming_;
  std::uintptr_t address_ = 0;
  Index remaining_bytes_ = 0, lines_per_step_;
};

template <int n_left, int n_right>
void add_tile(const double* left, const double* right, Index n_rows, double* sums, Index pitch,
              Prefetcher& prefetcher) {
  Prefetcher local_prefetcher = prefetcher;  // a copy can stay in registers
  Vector sum[n_left][n_right];
  for (auto& row : sum)
    for (auto& value : row) value = 0.0;
  for (Index r = 0; r < n_rows; r += width) {
    local_prefetcher.step();
    Vector a[n_left];
    for (int i = 0; i < n_left; ++i) a[i] = Vector::load_aligned(left + i * panel_pitch + r);
    for (int j = 0; j < n_right; ++j) {
      const Vector b = Vector::load_aligned(right + j * panel_pitch + r);
      for (int i = 0; i < n_left; ++i) sum[i][j] = xsimd::fma(a[i], b, sum[i][j]);
    }
  }
  prefetcher = local_prefetcher;
#pragma GCC unroll 8
  for (int i = 0; i < n_left; ++i)
#pragma GCC unroll 8
    for (int j = 0; j < n_right; ++j) sums[i * pitch + j] += xsimd::reduce_add(sum[i][j]);
}

// Adds the upper triangle of the Gram matrix of `size` columns, and writes the weighted columns to `weighted`.
template <int size>
void add_diagonal(const double* columns, const double* weights, Index n_rows, double* weighted, double* sums,
                  Index pitch, double* magnitudes, Prefetcher& prefetcher) {
  Prefetcher local_prefetcher = prefetcher;
  Vector sum[size][size], magnitude[size];
  for (int i = 0; i < size; ++i) {
    magnitude[i] = 0.0;
    for (auto& value : sum[i]) value = 0.0;
  }
  for (Index r = 0; r < n_rows; r += width) {
    local_prefetcher.step();
    const Vector w = Vector::load_aligned(weights + r);
    Vector a[size];
    for (int i = 0; i < size; ++i) a[i] = Vector::load_aligned(columns + i * panel_pitch + r);
#pragma GCC unroll 8
    for (int i = 0; i < size; ++i) {
      const Vector wa = w * a[i];
      wa.store_aligned(weighted + i * panel_pitch + r);
      magnitude[i] += xsimd::abs(wa * a[i]);
      for (int j = i; j < size; ++j) sum[i][j] = xsimd::fma(wa, a[j], sum[i][j]);
    }
  }
  prefetcher = local_prefetcher;
#pragma GCC unroll 8
  for (int i = 0; i < size; ++i) {
    magnitudes[i] += xsimd::reduce_add(magnitude[i]);
#pragma GCC unroll 8
    for (int j = i; j < size; ++j) sums[i * pitch + j] += xsimd::reduce_add(sum[i][j]);
  }
}

// The remainder columns come first, as a separate strip, so every tile is full on the right.
template <int size>
void add_strip(Index first, Index n_strip, const double* panel, Index m, const double* weights, Index n_rows,
               double* scratch, double* sums, Prefetcher& prefetcher) {
  if constexpr (size > 1) {
    if (n_strip < size)
      return add_strip<size - 1>(first, n_strip, panel, m, weights, n_rows, scratch, sums, prefetcher);
  }
  double* row = sums + first * m;
  add_diagonal<size>(panel + first * panel_pitch, weights, n_rows, scratch, row + first, m, sums + m * m + first,
                     prefetcher);
  for (Index j = first + size; j < m; j += tile) {
    add_tile<size, tile>(scratch, panel + j * panel_pitch, n_rows, row + j, m, prefetcher);
  }
}

void accumulate(const double* panel, Index m, const double* weights, Index n_rows, double* scratch, double* sums,
                PrefetchRows upcoming) {
  if (m == 0) return;
  const Index n_strips = (m + tile - 1) / tile;
  Prefetcher prefetcher(upcoming, n_strips * (n_strips + 1) / 2 * (panel_rows / width));
  for (Index first = 0, size = (m - 1) % tile + 1; first < m; first += size, size = tile) {
    add_strip<tile>(first, size, panel, m, weights, n_rows, scratch, sums, prefetcher);
  }
}

// The sums and operands of a tile of a product fit the vector registers.
constexpr int tile_vectors = has_32_registers ? 4 : 2, tile_columns = 5;

// Processes rows [first, end), whose count is a multiple of the tile size.
template <int n_vectors, int n_out>
void multiply_tiles(const double* in, Index n_in, const double* matrix, Index first, Index end, double* out) {
  for (Index r = first; r < end; r += n_vectors * width) {
    Vector sum[n_out][n_vectors];
    for (auto& column : sum)
      for (auto& value : column) value = 0.0;
    for (Index k = 0; k < n_in; ++k) {
      Vector x[n_vectors];
      for (int v = 0; v < n_vectors; ++v) x[v] = Vector::load_aligned(in + k * panel_pitch + r + v * width);
#pragma GCC unroll 8
      for (int j = 0; j < n_out; ++j) {
        for (int v = 0; v < n_vectors; ++v) sum[j][v] = xsimd::fma(x[v], Vector(matrix[j * n_in + k]), sum[j][v]);
      }
    }
#pragma GCC unroll 8
    for (int j = 0; j < n_out; ++j) {
      for (int v = 0; v < n_vectors; ++v) sum[j][v].store_aligned(out + j * panel_pitch + r + v * width);
    }
  }
}

template <int n_out>
void multiply_columns(const double* in, Index n_in, const double* matrix, Index n_rows, double* out) {
  const Index n_tiled_rows = n_rows - n_rows % (tile_vectors * width);
  multiply_tiles<tile_vectors, n_out>(in, n_in, matrix, 0, n_tiled_rows, out);
  multiply_tiles<1, n_out>(in, n_in, matrix, n_tiled_rows, n_rows, out);
}

void multiply(const double* in, Index n_in, const double* matrix, Index n_out, Index n_rows, double* out) {
  Index j = 0;
  for (; j + tile_columns <= n_out; j += tile_columns) {
    multiply_columns<tile_columns>(in, n_in, matrix + j * n_in, n_rows, out + j * panel_pitch);
  }
  for (; j < n_out; ++j) multiply_columns<1>(in, n_in, matrix + j * n_in, n_rows, out + j * panel_pitch);
}

}  // namespace

const GramKernels gram_kernels{accumulate, multiply};

}  // namespace steelyard::STEELYARD_ISA
