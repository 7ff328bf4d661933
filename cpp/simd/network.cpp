#include "simd/network.hpp"

#include "simd/activation.hpp"
#include "simd/vectors.hpp"

namespace steelyard::STEELYARD_ISA {
namespace {

// Vectors of rows in a tile. With `wide_panel` sums for each, they fill the 32 or 16 registers.
constexpr int tile_vectors = has_32_registers ? 4 : 2;

// A minimax rational function, within 4e-7 of tanh everywhere. xsimd's min and max propagate a NaN in their first
// operand.
[[gnu::always_inline]] inline xsimd::batch<float> compute_tanh(xsimd::batch<float> x) {
  using Lanes = xsimd::batch<float>;
  x = xsimd::min(xsimd::max(x, Lanes(-7.75f)), Lanes(7.75f));
  const Lanes square = x * x;
  const auto next = [&](Lanes sum, float coefficient) { return xsimd::fma(sum, square, Lanes(coefficient)); };
  const Lanes numerator = next(next(next(46.496212f, 12024.957f), 527307.75f), 4081064.75f);
  const Lanes denominator = next(next(next(square + 971.760315f, 97110.5f), 1887654.62f), 4081067.0f);
  return x * numerator / denominator;
}

// Within 5e-16 in absolute terms, for one exponential.
[[gnu::noinline]] Vector compute_tanh(Vector x) { return 2.0 / (1.0 + xsimd::exp(-2.0 * x)) - 1.0; }

template <Activation Kind, class T>
[[gnu::always_inline]] inline xsimd::batch<T> activate(xsimd::batch<T> x) {
  const xsimd::batch<T> half(0.5);
  if constexpr (Kind == Activation::relu) return xsimd::max(x, xsimd::batch<T>(0));
  if constexpr (Kind == Activation::tanh) return compute_tanh(x);
  if constexpr (Kind == Activation::logistic) return xsimd::fma(compute_tanh(half * x), half, half);
  if constexpr (Kind == Activation::smooth) return SmoothActivation<T>(x).value;
  return x;
}

// out = activation(biases + in @ weights), for `Outputs` units and `Vectors` vectors of rows. Each sum runs over its
// inputs in order, so the shape of the tile does not affect the result.
template <int Vectors, int Outputs, Activation Kind, class T>
[[gnu::always_inline]] inline void multiply_panel(const T* panel, const T* in, Index n_inputs, T* out) {
  using Lanes = xsimd::batch<T>;
  constexpr int width = Lanes::size;
  Lanes sums[Outputs][Vectors];
#pragma GCC unroll 8
  for (int o = 0; o < Outputs; ++o) {
#pragma GCC unroll 8
    for (int v = 0; v < Vectors; ++v) sums[o][v] = Lanes(panel[o]);
  }
  const T* const end = in + n_inputs * Vectors * width;
  do {
    panel += Outputs;
    Lanes x[Vectors];
#pragma GCC unroll 8
    for (int v = 0; v < Vectors; ++v) x[v] = Lanes::load_aligned(in + v * width);
#pragma GCC unroll 8
    for (int o = 0; o < Outputs; ++o) {
#pragma GCC unroll 8
      for (int v = 0; v < Vectors; ++v) sums[o][v] = xsimd::fma(x[v], Lanes(panel[o]), sums[o][v]);
    }
    in += Vectors * width;
  } while (in != end);
#pragma GCC unroll 8
  for (int o = 0; o < Outputs; ++o) {
#pragma GCC unroll 8
    for (int v = 0; v < Vectors; ++v) {
      activate<Kind>(sums[o][v]).store_aligned(out + (o * Vectors + v) * width);
    }
  }
}

// Returns the next layer's first panel.
template <int Vectors, Activation Kind, class T>
const T* multiply_layer(const T* panel, const T* in, Index n_inputs, Index n_outputs, T* out) {
  constexpr Index rows = Vectors * xsimd::batch<T>::size;
  Index o = 0;
  for (; o + wide_panel <= n_outputs; o += wide_panel, panel += (n_inputs + 1) * wide_panel) {
    multiply_panel<Vectors, wide_panel, Kind>(panel, in, n_inputs, out + o * rows);
  }
  for (; o < n_outputs; o += narrow_panel, panel += (n_inputs + 1) * narrow_panel) {
    multiply_panel<Vectors, narrow_panel, Kind>(panel, in, n_inputs, out + o * rows);
  }
  return panel;
}

template <int Vectors, class T>
void run_tile(const Layers<T>& layers, const double* const* columns, Index first, double* __restrict out, Index pitch,
              T* scratch) {
  constexpr Index rows = Vectors * xsimd::batch<T>::size;
  T* in = scratch;
  T* next = scratch + layers.widest * rows;
  for (Index c = 0; c < layers.sizes[0]; ++c) {
    const double* __restrict column = columns[c] + first;
    T* __restrict converted = in + c * rows;
    // The next tile's rows: there may be more columns than the processor prefetches by itself.
    for (Index i = rows; i < 2 * rows; i += 8) prefetch(column, i * sizeof(double));
    for (Index i = 0; i < rows; ++i) converted[i] = static_cast<T>(column[i]);
  }
  using enum Activation;
  static constexpr decltype(&multiply_layer<Vectors, identity, T>) by_activation[] = {
      multiply_layer<Vectors, identity, T>, multiply_layer<Vectors, relu, T>, multiply_layer<Vectors, tanh, T>,
      multiply_layer<Vectors, logistic, T>, multiply_layer<Vectors, smooth, T>};
  const T* panel = layers.parameters;
  for (Index layer = 0; layer < layers.n_layers; ++layer) {
    const Index n_inputs = layers.sizes[layer], n_outputs = layers.sizes[layer + 1];
    const Activation activation = layer + 1 < layers.n_layers ? layers.activation : identity;
    panel = by_activation[static_cast<int>(activation)](panel, in, n_inputs, n_outputs, next);
    T* const previous = in;
    in = next;
    next = previous;
  }
  for (Index k = 0; k < layers.sizes[layers.n_layers]; ++k) {
    for (Index i = 0; i < rows; ++i) out[k * pitch + first + i] = in[k * rows + i];
  }
}

template <class T>
void run_network(const Layers<T>& layers, const double* const* columns, Index n_rows, double* out, Index pitch,
                 void* scratch) {
  constexpr Index width = xsimd::batch<T>::size;
  for (Index first = 0; first < n_rows; first += tile_vectors * width) {
    if (n_rows - first > width) {
      run_tile<tile_vectors>(layers, columns, first, out, pitch, static_cast<T*>(scratch));
    } else {
      run_tile<1>(layers, columns, first, out, pitch, static_cast<T*>(scratch));
    }
  }
}

void evaluate_quadratic(const double* terms, const double* const* columns, Index n_columns, Index n_rows, double* out) {
  using Lanes = xsimd::batch<double>;
  constexpr int width = Lanes::size, vectors = 2 * tile_vectors;
  for (Index first = 0; first < n_rows; first += vectors * width) {
    const double* term = terms;
    Lanes total[vectors], inner[vectors];
    for (auto& part : total) part = 0;
    for (Index i = 0; i < n_columns; ++i) {
      for (auto& part : inner) part = *term;
      ++term;
      for (Index j = i; j < n_columns; ++j, ++term) {
        for (int v = 0; v < vectors; ++v) {
          inner[v] = xsimd::fma(Lanes::load_aligned(columns[j] + first + v * width), Lanes(*term), inner[v]);
        }
      }
      for (int v = 0; v < vectors; ++v) {
        total[v] = xsimd::fma(Lanes::load_aligned(columns[i] + first + v * width), inner[v], total[v]);
      }
    }
    for (int v = 0; v < vectors; ++v) total[v].store_aligned(out + first + v * width);
  }
}

}  // namespace

const NetworkKernels network_kernels{run_network<float>, run_network<double>, evaluate_quadratic};

}  // namespace steelyard::STEELYARD_ISA
