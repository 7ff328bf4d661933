// Training a small network in float32: its logits, the gradient of its cross-entropy, and a step of the sampler.
//
// Every hidden layer has `n_units` units, which lie in the vector lanes. For a row with dense inputs x and codes c,
//
//   z_1 = x W + sum over c of E[c]         E is the weights of one-hot inputs, looked up rather than multiplied
//   z_(l+1) = smooth(z_l) W_l + b_l
//   f = smooth(z_depth) . v + z_1[0] + b    unit 0 of the first layer also goes straight to the output
//   logit = offset + a + f / sqrt(1 + (k f)^2)
//
// The last line makes the logit saturate at a +- 1/k, as it does when two samples mix the same populations in different
// proportions. With k = 0 it is unbounded.
//
// The parameters are rows of `n_units` numbers: W, E, then each W_l followed by its b_l, then v, then (b, k, a, 0...).
#pragma once

#include <cstdint>

#include "simd/columns.hpp"

namespace steelyard {

inline constexpr Index n_units = 32;
inline constexpr Index train_block_rows = 32;
inline constexpr Index block_size = (train_block_rows + 5) * n_units;  // no power of two, so that layers do not alias
inline constexpr Index dense_multiple = 8;                             // dense inputs are padded to a multiple of this

struct NetworkShape {
  Index n_dense, n_code_columns, n_codes, depth;
};

// Row-major inputs, and each row's label, weight and offset. Those three may be null if only logits are computed.
struct NetworkRows {
  const float* dense;
  const std::int32_t* codes;
  const float *y, *weight, *offset;
};

// Adam on the mean loss plus a Gaussian prior, with Langevin noise. Per parameter, with g the gradient of both:
//   length = rate / sqrt(mean g^2 + floor^2),   parameter -= length * (mean g) + noise * sqrt(length) * (unit noise)
struct SamplerStep {
  float data_scale;   // of the summed gradient
  float prior_scale;  // of precision * parameter
  float rate, noise, floor;
  float momentum_rate, square_rate;  // of this gradient in the running means
  std::uint32_t seed;
};

struct TrainingKernels {
  // Both take 1 to `train_block_rows` row indices. `scratch` is aligned, and holds train_block_rows * n_dense + (2 *
  // depth + 2) * block_size numbers.
  void (*compute_logits)(const NetworkShape& shape, const float* parameters, const NetworkRows& rows,
                         const std::int32_t* row_indices, Index count, float* scratch, float* out);
  // Adds to `gradient`, and returns the summed loss. `transposed` holds the transpose of each W_l. The `n_upcoming`
  // rows after the first `count` are prefetched.
  float (*add_gradient)(const NetworkShape& shape, const float* parameters, const float* transposed,
                        const NetworkRows& rows, const std::int32_t* row_indices, Index count, Index n_upcoming,
                        float* scratch, float* gradient);
  // Updates `size` parameters, adds them to `total`, and clears `gradient`.
  void (*update_parameters)(const SamplerStep& step, const float* precision, Index size, float* gradient,
                            float* parameters, float* momentum, float* square, float* total);
};

STEELYARD_DECLARE_KERNELS(TrainingKernels, training_kernels)

}  // namespace steelyard
