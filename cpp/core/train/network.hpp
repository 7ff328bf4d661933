// Passes of a small network over indexed rows. simd/train/network.hpp describes the network.
#pragma once

#include <span>

#include "simd/train/network.hpp"

namespace steelyard {

using RowIndices = std::span<const std::int32_t>;

// Returns the number of rows of `n_units` parameters.
inline Index count_parameter_rows(const NetworkShape& shape) {
  return shape.n_dense + shape.n_codes + (shape.depth - 1) * (n_units + 1) + 2;
}

void compute_network_logits(const NetworkShape& shape, const float* parameters, const NetworkRows& rows,
                            RowIndices row_indices, float* out);

// Returns the summed cross-entropy, and adds its gradient to `gradient`.
double add_network_gradient(const NetworkShape& shape, const float* parameters, const NetworkRows& rows,
                            RowIndices row_indices, float* gradient);

// The sampler state that persists between calls. Each array has one element per parameter.
struct Chain {
  float *parameters, *momentum, *square;
};

struct Schedule {
  Index first_step, n_steps, batch_rows;
  float rate, noise, prior_scale, floor;  // as in SamplerStep
  std::uint32_t seed;
};

// Takes the schedule's steps on consecutive batches of `row_indices`, which wraps around.
// Writes the mean of the parameters over those steps, and returns the mean loss of a row. Threads share each batch.
double advance_chain(const NetworkShape& shape, const Chain& chain, const float* precision, const NetworkRows& rows,
                     RowIndices row_indices, const Schedule& schedule, float* mean, int n_threads);

}  // namespace steelyard
