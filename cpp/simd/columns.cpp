#include "simd/columns.hpp"

#include "simd/vectors.hpp"

namespace steelyard::STEELYARD_ISA {
namespace {

template <class Doubles>
XSIMD_INLINE void transpose(Doubles* v) {
  xsimd::transpose(v, v + Doubles::size);
}

#if XSIMD_WITH_AVX512F
// xsimd::transpose goes through memory at this width.
XSIMD_INLINE void transpose(Vector* v) {
  for (int i = 0; i < 8; i += 2) {
    const Vector a = v[i], b = v[i + 1];
    v[i] = xsimd::shuffle(a, b, xsimd::batch_constant<uint64_t, Vector::arch_type, 0, 8, 2, 10, 4, 12, 6, 14>());
    v[i + 1] = xsimd::shuffle(a, b, xsimd::batch_constant<uint64_t, Vector::arch_type, 1, 9, 3, 11, 5, 13, 7, 15>());
  }
  for (int step = 2; step <= 4; step *= 2) {
    for (int i = 0; i < 8; ++i) {
      if (i & step) continue;
      const Vector a = v[i], b = v[i + step];
      v[i] = _mm512_shuffle_f64x2(a, b, 0x88);
      v[i + step] = _mm512_shuffle_f64x2(a, b, 0xdd);
    }
  }
}
#endif

template <class T>
const T* get_element(const Column& column, RowRange rows, Index i) {
  return reinterpret_cast<const T*>(
      column.data + (rows.row_indices ? rows.row_indices[rows.first + i] : rows.first + i) * column.stride);
}

template <class T>
void load_column(const Column column, double shift, RowRange rows, double* __restrict out) {
  if (column.stride == 0) {
    const double value = *get_element<T>(column, rows, 0) - shift;
    for (Index i = 0; i < rows.count; ++i) out[i] = value;
  } else if (!rows.row_indices && column.stride == sizeof(T)) {
    const T* const in = get_element<T>(column, rows, 0);
    for_each_vector(rows.count, [=](Index i, Index count) {
      prefetch(in + i);  // callers read the rows sequentially
      store_partial(load_partial(in + i, count) - shift, count, out + i);
    });
  } else {
    for (Index i = 0; i < rows.count; ++i) out[i] = *get_element<T>(column, rows, i) - shift;
  }
}

// Loads contiguous rows of n columns. Compilers vectorize this with shuffles.
template <int n, class T>
void load_interleaved(const T* __restrict in, const double* shift, Index n_rows, double* __restrict out, Index pitch) {
  double offset[n];
  for (int c = 0; c < n; ++c) offset[c] = shift ? shift[c] : 0;
#if defined(__GNUC__) && !defined(__clang__)
#pragma GCC ivdep
#endif
  for (Index i = 0; i < n_rows; ++i) {
    for (int c = 0; c < n; ++c) out[c * pitch + i] = in[i * n + c] - offset[c];
  }
}

// Columns that are adjacent in each row are transposed in the largest squares that fit. The last square in each
// direction overlaps its neighbor, so nothing outside the block is read.
template <int square_size, class T>
void load_squares(const Column first_column, Index n_columns, const double* shift, RowRange rows,
                  double* __restrict out, Index pitch) {
  if constexpr (square_size > 2) {
    if (n_columns < square_size || rows.count < square_size)
      return load_squares<square_size / 2, T>(first_column, n_columns, shift, rows, out, pitch);
  }
  using Line = xsimd::make_sized_batch_t<double, square_size>;
  for (Index next_row = 0; next_row < rows.count; next_row += square_size) {
    const Index row = next_row + square_size <= rows.count ? next_row : rows.count - square_size;
    const T* in[square_size];
    for (int i = 0; i < square_size; ++i) in[i] = get_element<T>(first_column, rows, row + i);
    for (Index next = 0; next < n_columns; next += square_size) {
      const Index c = next + square_size <= n_columns ? next : n_columns - square_size;
      const Line offset = shift ? Line::load_unaligned(shift + c) : Line(0.0);
      Line square[square_size];
      for (int i = 0; i < square_size; ++i) square[i] = load_full<Line>(in[i] + c) - offset;
      transpose(square);
      for (int i = 0; i < square_size; ++i) square[i].store_unaligned(out + (c + i) * pitch + row);
    }
  }
}

// Loads the first column and those that follow it in memory. Returns their count.
template <class T>
Index load_adjacent(const Column* columns, Index n_columns, const double* shift, RowRange rows, double* out,
                    Index pitch) {
  constexpr Index size = sizeof(T);
  const Column first_column = columns[0];
  Index run = 1;
  while (run < n_columns && columns[run].is_double == first_column.is_double &&
         columns[run].stride == first_column.stride && columns[run].data == columns[run - 1].data + size) {
    ++run;
  }
  if (run == 1 || rows.count == 1) {
    for (Index c = 0; c < run; ++c) load_column<T>(columns[c], shift ? shift[c] : 0, rows, out + c * pitch);
  } else if (run <= 3 && first_column.stride == run * size && !rows.row_indices) {
    (run == 2 ? load_interleaved<2, T> : load_interleaved<3, T>)(get_element<T>(first_column, rows, 0), shift,
                                                                 rows.count, out, pitch);
  } else {
    load_squares<width, T>(first_column, run, shift, rows, out, pitch);
  }
  return run;
}

void load_shifted(const Column* columns, Index n_columns, const double* shift, RowRange rows, double* out,
                  Index pitch) {
  for (Index c = 0; c < n_columns && rows.count > 0;) {
    const auto load = columns[c].is_double ? load_adjacent<double> : load_adjacent<float>;
    c += load(columns + c, n_columns - c, shift ? shift + c : nullptr, rows, out + c * pitch, pitch);
  }
}

void load_doubles(const Column* columns, Index n_columns, Index first, Index n_rows, double* out, Index pitch) {
  load_shifted(columns, n_columns, nullptr, {nullptr, first, n_rows}, out, pitch);
}

void narrow_to_floats(const double* values, Index n_rows, float* out) {
  for (Index i = 0; i < n_rows; ++i) out[i] = static_cast<float>(values[i]);
}

}  // namespace

const ColumnKernels column_kernels{load_doubles, load_shifted, narrow_to_floats};

}  // namespace steelyard::STEELYARD_ISA
