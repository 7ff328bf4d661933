#include "simd/train/network.hpp"

#include <cstring>

#include "simd/activation.hpp"
#include "simd/vectors.hpp"

namespace steelyard::STEELYARD_ISA {
namespace {

using Lanes = xsimd::batch<float>;
constexpr Index lanes = Lanes::size;
constexpr Index layer_size = (n_units + 1) * n_units;
constexpr int tile_rows = has_32_registers ? 8 : 4;  // times two vectors of sums, which leaves registers for loads

XSIMD_INLINE Lanes load(const float* values) { return Lanes::load_unaligned(values); }

// The matrix product of the forward pass, the backward pass and the weight gradient. For `at` = r * n_units + u, calls
// finish(at, start(at) + sum over k of a[r * row_step + k * depth_step] * b[k * n_units + u]) on vectors of u.
template <class Start, class Finish>
XSIMD_INLINE void multiply(const float* a, Index row_step, Index depth_step, Index n_rows, Index depth, const float* b,
                           Start start, Finish finish) {
  for (Index r = 0; r < n_rows; r += tile_rows) {
    for (Index u = 0; u < n_units; u += 2 * lanes) {
      Lanes sums[tile_rows][2];
#pragma GCC unroll 16
      for (int i = 0; i < 2 * tile_rows; ++i) sums[i / 2][i % 2] = start((r + i / 2) * n_units + u + i % 2 * lanes);
      const float *left = a + r * row_step, *right = b + u;
#pragma GCC unroll 2
      for (Index k = 0; k < depth; ++k, left += depth_step, right += n_units) {
        const Lanes first = load(right), second = load(right + lanes);
#pragma GCC unroll 8
        for (int i = 0; i < tile_rows; ++i) {
          const Lanes factor(left[i * row_step]);
          sums[i][0] = xsimd::fma(factor, first, sums[i][0]);
          sums[i][1] = xsimd::fma(factor, second, sums[i][1]);
        }
      }
#pragma GCC unroll 16
      for (int i = 0; i < 2 * tile_rows; ++i) finish((r + i / 2) * n_units + u + i % 2 * lanes, sums[i / 2][i % 2]);
    }
  }
}

// gradient += inputs' . deltas, over the block.
XSIMD_INLINE void add_weight_gradient(const float* inputs, Index n_inputs, const float* deltas, float* gradient) {
  multiply(
      inputs, 1, n_inputs, n_inputs, train_block_rows, deltas, [=](Index at) { return load(gradient + at); },
      [=](Index at, Lanes sum) { sum.store_unaligned(gradient + at); });
}

XSIMD_INLINE void add_units(const float* from, float* to) {
  for (Index u = 0; u < n_units; u += lanes) (load(to + u) + load(from + u)).store_unaligned(to + u);
}

// The activations and gradients of one block of rows. A short block is padded with its last row, at weight 0.
class Block {
 public:
  Block(const NetworkShape& shape, const float* parameters, const NetworkRows& rows, const std::int32_t* row_indices,
        Index count, float* scratch)
      : shape_(shape),
        parameters_(parameters),
        rows_(rows),
        count_(count),
        hidden_offset_((shape.n_dense + shape.n_codes) * n_units),
        output_offset_(hidden_offset_ + (shape.depth - 1) * layer_size),
        values_(scratch),
        slopes_(values_ + shape.depth * block_size),
        deltas_(slopes_ + shape.depth * block_size),
        dense_(deltas_ + 2 * block_size) {
    for (Index r = 0; r < train_block_rows; ++r) row_[r] = row_indices[r < count ? r : count - 1];
  }

  void forward() {
    const Index n_dense = shape_.n_dense;
    float* const dense = dense_;
    float* const first = deltas_;  // unused until the backward pass
    for (Index r = 0; r < train_block_rows; ++r) {
      const float* const from = rows_.dense + row_[r] * n_dense;
      for (Index k = 0; k < n_dense; k += dense_multiple) {
        std::memcpy(dense + r * n_dense + k, from + k, dense_multiple * sizeof(float));
      }
      Lanes sums[n_units / lanes];
      for (Lanes& sum : sums) sum = 0;
      for (Index c = 0; c < shape_.n_code_columns; ++c) {
        const float* const weights = parameters_ + get_code_offset(r, c);
        for (Index v = 0; v < n_units / lanes; ++v) sums[v] += load(weights + v * lanes);
      }
      for (Index v = 0; v < n_units / lanes; ++v) sums[v].store_unaligned(first + r * n_units + v * lanes);
    }
    multiply(
        dense_, n_dense, 1, train_block_rows, n_dense, parameters_, [=](Index at) { return load(first + at); },
        [=, values = values_, slopes = slopes_](Index at, Lanes z) {
          z.store_unaligned(first + at);
          activate(z, values + at, slopes + at);
        });
    for (Index layer = 1; layer < shape_.depth; ++layer) {
      const float *const weights = parameters_ + get_weights_offset(layer), *const biases = weights + n_units * n_units;
      float *const values = values_ + layer * block_size, *const slopes = slopes_ + layer * block_size;
      multiply(
          values - block_size, n_units, 1, train_block_rows, n_units, weights,
          [=](Index at) { return load(biases + (at & (n_units - 1))); },
          [=](Index at, Lanes z) { activate(z, values + at, slopes + at); });
    }
    const float *const last = values_ + (shape_.depth - 1) * block_size, *const v = parameters_ + output_offset_;
    for (Index r = 0; r < train_block_rows; ++r) {
      Lanes sum(0);
      for (Index u = 0; u < n_units; u += lanes) sum = xsimd::fma(load(last + r * n_units + u), load(v + u), sum);
      f_[r] = xsimd::reduce_add(sum) + first[r * n_units] + get_scalar(0);
    }
    for (Index r = 0; r < train_block_rows; r += lanes) {
      const Lanes f = load(f_ + r), scaled_f = f * get_scalar(1),
                  root = compute_inverse_sqrt(xsimd::fma(scaled_f, scaled_f, Lanes(1)));
      (root * root * root).store_unaligned(link_slope_ + r);
      xsimd::fma(f, root, Lanes(get_scalar(2))).store_unaligned(logit + r);
    }
    for (Index r = 0; rows_.offset && r < train_block_rows; ++r) logit[r] += rows_.offset[row_[r]];
  }

  float backward(const float* transposed, float* gradient) {
    float d_f[train_block_rows];
    const float loss = compute_output_gradient(d_f, gradient + output_offset_ + n_units);
    float *deltas = deltas_, *earlier = deltas_ + block_size;
    const Index last = (shape_.depth - 1) * block_size;
    for (Index u = 0; u < n_units; u += lanes) {
      const Lanes v = load(parameters_ + output_offset_ + u);
      Lanes d_v = load(gradient + output_offset_ + u);
      for (Index r = 0, at = u; r < train_block_rows; ++r, at += n_units) {
        d_v = xsimd::fma(load(values_ + last + at), Lanes(d_f[r]), d_v);
        (v * d_f[r] * load(slopes_ + last + at)).store_unaligned(deltas + at);
      }
      d_v.store_unaligned(gradient + output_offset_ + u);
    }
    for (Index layer = shape_.depth - 1; layer > 0; --layer) {
      float* const d_weights = gradient + get_weights_offset(layer);
      add_weight_gradient(values_ + (layer - 1) * block_size, n_units, deltas, d_weights);
      for (Index u = 0; u < n_units; u += lanes) {
        Lanes d_bias = load(d_weights + n_units * n_units + u);
        for (Index r = 0; r < train_block_rows; ++r) d_bias += load(deltas + r * n_units + u);
        d_bias.store_unaligned(d_weights + n_units * n_units + u);
      }
      const float* const slopes = slopes_ + (layer - 1) * block_size;
      multiply(
          deltas, n_units, 1, train_block_rows, n_units, transposed + (layer - 1) * n_units * n_units,
          [](Index) { return Lanes(0); },
          [=](Index at, Lanes sum) { (sum * load(slopes + at)).store_unaligned(earlier + at); });
      float* const previous = deltas;
      deltas = earlier;
      earlier = previous;
    }
    for (Index r = 0; r < train_block_rows; ++r) deltas[r * n_units] += d_f[r];
    add_weight_gradient(dense_, shape_.n_dense, deltas, gradient);
    for (Index r = 0; r < count_; ++r) {
      for (Index c = 0; c < shape_.n_code_columns; ++c)
        add_units(deltas + r * n_units, gradient + get_code_offset(r, c));
    }
    return loss;
  }

  float logit[train_block_rows];

 private:
  static XSIMD_INLINE void activate(Lanes z, float* value, float* slope) {
    const SmoothActivation<float> unit(z);
    unit.value.store_unaligned(value);
    unit.slope.store_unaligned(slope);
  }

  // Writes each row's derivative in f, adds those in (b, k, a), and returns the loss.
  float compute_output_gradient(float* d_f, float* d_scalars) const {
    float y[train_block_rows], w[train_block_rows];
    for (Index r = 0; r < train_block_rows; ++r) {
      y[r] = rows_.y[row_[r]];
      w[r] = r >= count_ ? 0 : rows_.weight ? rows_.weight[row_[r]] : 1;
    }
    Lanes loss(0), d_b(0), d_k(0), d_a(0);
    for (Index r = 0; r < train_block_rows; r += lanes) {
      const Lanes z = load(logit + r), f = load(f_ + r);
      const Lanes tail = xsimd::exp(xsimd::max(-xsimd::abs(z), Lanes(-30))), larger = 1.0f / (1.0f + tail);
      const Lanes error = load(w + r) * (xsimd::select(z > 0, larger, tail * larger) - load(y + r));
      const Lanes slope = error * load(link_slope_ + r);
      loss += load(w + r) * (xsimd::max(z, Lanes(0)) - load(y + r) * z - xsimd::log(larger));
      slope.store_unaligned(d_f + r);
      d_b += slope;
      d_k -= slope * f * f * f * get_scalar(1);
      d_a += error;
    }
    d_scalars[0] += xsimd::reduce_add(d_b);
    d_scalars[1] += xsimd::reduce_add(d_k);
    d_scalars[2] += xsimd::reduce_add(d_a);
    return xsimd::reduce_add(loss);
  }

  float get_scalar(Index which) const { return parameters_[output_offset_ + n_units + which]; }
  Index get_weights_offset(Index layer) const { return hidden_offset_ + (layer - 1) * layer_size; }
  Index get_code_offset(Index r, Index column) const {
    return (shape_.n_dense + rows_.codes[row_[r] * shape_.n_code_columns + column]) * n_units;
  }

  const NetworkShape shape_;
  const float* const parameters_;
  const NetworkRows rows_;
  const Index count_, hidden_offset_, output_offset_;
  float *const values_, *const slopes_, *const deltas_, *const dense_;
  Index row_[train_block_rows];
  float f_[train_block_rows], link_slope_[train_block_rows];
};

void compute_logits(const NetworkShape& shape, const float* parameters, const NetworkRows& rows,
                    const std::int32_t* row_indices, Index count, float* scratch, float* out) {
  Block block(shape, parameters, rows, row_indices, count, scratch);
  block.forward();
  for (Index r = 0; r < count; ++r) out[r] = block.logit[r];
}

float add_gradient(const NetworkShape& shape, const float* parameters, const float* transposed, const NetworkRows& rows,
                   const std::int32_t* row_indices, Index count, Index n_upcoming, float* scratch, float* gradient) {
  Block block(shape, parameters, rows, row_indices, count, scratch);
  block.forward();
  for (Index r = count; r < count + n_upcoming; ++r) {
    const Index row = row_indices[r];
    for (Index k = 0; k < shape.n_dense; k += 16) prefetch(rows.dense + row * shape.n_dense + k, 0);
    prefetch(rows.codes + row * shape.n_code_columns, 0);
    prefetch(rows.y + row, 0);
  }
  return block.backward(transposed, gradient);
}

// Uniform with variance 1, from a hash of each counter. Summed over many steps it is approximately normal.
XSIMD_INLINE Lanes generate_unit_noise(xsimd::batch<std::uint32_t> counter) {
  counter *= 0x9e3779b1u;
  counter = (counter ^ (counter >> 16)) * 0x85ebca6bu;
  counter = (counter ^ (counter >> 13)) * 0xc2b2ae35u;
  return xsimd::to_float(xsimd::bitwise_cast<std::int32_t>(counter)) * (1.7320508f * 0x1p-31f);
}

void update_parameters(const SamplerStep& settings, const float* precision, Index size, float* gradient,
                       float* parameters, float* momentum, float* square, float* total) {
  constexpr std::uint32_t lane_indices[16] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  const SamplerStep s = settings;
  auto counter = xsimd::batch<std::uint32_t>::load_unaligned(lane_indices) + s.seed;
  for (Index i = 0; i < size; i += lanes, counter += lanes) {
    Lanes value = load(parameters + i), mean = load(momentum + i), mean_square = load(square + i);
    // The 1e-15 and 1e-30 keep an inactive parameter's moments from becoming subnormal, which is a hundred times
    // slower.
    const Lanes g = xsimd::fma(load(gradient + i), Lanes(s.data_scale), load(precision + i) * value * s.prior_scale);
    mean = xsimd::fma(g - mean, Lanes(s.momentum_rate), mean) + 1e-15f;
    mean_square = xsimd::fma(xsimd::fma(g, g, -mean_square), Lanes(s.square_rate), mean_square) + 1e-30f;
    const Lanes inverse = xsimd::rsqrt(mean_square + s.floor * s.floor), length = inverse * s.rate;
    value = xsimd::fnma(length, mean, value);
    value = xsimd::fma(length * xsimd::rsqrt(length) * s.noise, generate_unit_noise(counter), value);
    value.store_unaligned(parameters + i);
    mean.store_unaligned(momentum + i);
    mean_square.store_unaligned(square + i);
    (load(total + i) + value).store_unaligned(total + i);
    Lanes(0).store_unaligned(gradient + i);
  }
}

}  // namespace

const TrainingKernels training_kernels{compute_logits, add_gradient, update_parameters};

}  // namespace steelyard::STEELYARD_ISA
