// Dense layers and quadratic forms on a block of rows. Each row has a vector lane, and weights are broadcast.
#pragma once

#include "simd/model.hpp"

namespace steelyard {

enum class Activation { identity, relu, tanh, logistic, smooth };

// A layer's outputs are computed in wide panels, and the remainder in narrow ones.
inline constexpr Index wide_panel = 6, narrow_panel = 2;

// A tile of rows takes at most this many bytes per unit of a layer.
inline constexpr Index tile_bytes = 256;

template <class T>
struct Layers {
  // For each layer, for each panel: its biases, then its weights from each input. The last panel is padded.
  const T* parameters;
  const Index* sizes;  // of the input and of each layer
  Index n_layers;
  Index widest;  // of `sizes`, with padding
  Activation activation;
};

// `scratch` holds 2 * widest * tile_bytes. Output k goes to out + k * pitch.
template <class T>
using RunNetwork = void (*)(const Layers<T>& layers, const double* const* columns, Index n_rows, double* out,
                            Index pitch, void* scratch);

struct NetworkKernels {
  RunNetwork<float> run_floats;
  RunNetwork<double> run_doubles;
  // The sum over i of x_i (b_i + sum over j >= i of a_ij x_j). `terms` holds b_i and then its a_ij, for each i.
  void (*evaluate_quadratic)(const double* terms, const double* const* columns, Index n_columns, Index n_rows,
                             double* out);
};

STEELYARD_DECLARE_KERNELS(NetworkKernels, network_kernels)

}  // namespace steelyard
