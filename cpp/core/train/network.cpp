#include "core/train/network.hpp"

#include <algorithm>
#include <bit>
#include <cmath>
#include <utility>

#include "core/parallel.hpp"
#include "core/step.hpp"

namespace steelyard {
namespace {

// The time constants, in steps, of Adam's moving averages of the gradient and of its square.
constexpr Index momentum_steps = 10, square_steps = 200;

Aligned<float> allocate_scratch(const NetworkShape& shape) {
  return Aligned<float>(train_block_rows * shape.n_dense + (2 * shape.depth + 2) * block_size);
}

void transpose_hidden_layers(const NetworkShape& shape, const float* parameters, Aligned<float>& transposed) {
  transposed.resize((shape.depth - 1) * n_units * n_units);
  const float* weights = parameters + (shape.n_dense + shape.n_codes) * n_units;
  for (Index layer = 0; layer + 1 < shape.depth; ++layer, weights += (n_units + 1) * n_units) {
    float* const out = &transposed[layer * n_units * n_units];
    for (Index i = 0; i < n_units; ++i) {
      for (Index j = 0; j < n_units; ++j) out[i * n_units + j] = weights[j * n_units + i];
    }
  }
}

// Processes the first `count` rows of `row_indices`, and prefetches those after them.
double backpropagate(const NetworkShape& shape, const float* parameters, const float* transposed,
                     const NetworkRows& rows, RowIndices row_indices, Index count, float* scratch, float* gradient) {
  double loss = 0;
  for (Index first = 0; first < count; first += train_block_rows) {
    const Index n_rows = std::min(train_block_rows, count - first);
    const Index n_upcoming = std::min(train_block_rows, std::ssize(row_indices) - first - n_rows);
    loss += training_kernels().add_gradient(shape, parameters, transposed, rows, &row_indices[first], n_rows,
                                            n_upcoming, scratch, gradient);
  }
  return loss;
}

// Rows [first, first + count) of every batch. They have a gradient of their own, so that shards can run concurrently.
struct alignas(64) Shard {
  Index first, count;
  Aligned<float> gradient;
  Aligned<std::int32_t> row_indices;  // this step's rows, then the first block of the next step's, to be prefetched
  double loss = 0;
};

// The shards depend on the shape and the batch size alone. Their count is a power of two, which divides evenly among
// two or four threads, and is so small that adding their gradients takes at most about 4% of a step.
std::vector<Shard> split_batch(const NetworkShape& shape, Index batch_rows) {
  constexpr Index min_shard_blocks = 3, min_products_per_addition = 32;
  const Index n_blocks = Blocks{batch_rows, train_block_rows}.count();
  const Index parameter_rows = count_parameter_rows(shape), multiplied_rows = parameter_rows - shape.n_codes;
  const Index max_extra_shards = batch_rows * multiplied_rows / (min_products_per_addition * parameter_rows);
  const Index max_shards = std::clamp<Index>(n_blocks / min_shard_blocks, 1, 1 + max_extra_shards);
  const Index n_shards = std::bit_floor(static_cast<std::size_t>(max_shards));
  std::vector<Shard> shards;
  for (Index shard = 0, first = 0; shard < n_shards; ++shard) {
    const Index end = std::min(batch_rows, (shard + 1) * n_blocks / n_shards * train_block_rows);
    shards.push_back({first, end - first, Aligned<float>(parameter_rows * n_units),
                      Aligned<std::int32_t>(end - first + train_block_rows)});
    first = end;
  }
  return shards;
}

// Fills `out` from `row_indices`, starting at `first` and wrapping around.
void copy_cyclically(RowIndices row_indices, Index first, std::span<std::int32_t> out) {
  Index cursor = first % std::ssize(row_indices);
  for (std::int32_t& row : out) {
    row = row_indices[cursor];
    cursor = cursor + 1 == std::ssize(row_indices) ? 0 : cursor + 1;
  }
}

// Moves elements [first, end) of all gradients into the first shard's, adding them in shard order.
void merge_gradients(std::span<Shard> shards, Index first, Index end) {
  float* const total = shards[0].gradient.data();
  for (Shard& shard : shards.subspan(1)) {
    float* const gradient = shard.gradient.data();
    for (Index i = first; i < end; ++i) total[i] += std::exchange(gradient[i], 0.0f);
  }
}

}  // namespace

void compute_network_logits(const NetworkShape& shape, const float* parameters, const NetworkRows& rows,
                            RowIndices row_indices, float* out) {
  Aligned<float> scratch = allocate_scratch(shape),
                 aligned(parameters, parameters + count_parameter_rows(shape) * n_units);
  for (Index first = 0; first < std::ssize(row_indices); first += train_block_rows) {
    const Index count = std::min(train_block_rows, std::ssize(row_indices) - first);
    training_kernels().compute_logits(shape, aligned.data(), rows, &row_indices[first], count, scratch.data(),
                                      out + first);
  }
}

double add_network_gradient(const NetworkShape& shape, const float* parameters, const NetworkRows& rows,
                            RowIndices row_indices, float* gradient) {
  Aligned<float> scratch = allocate_scratch(shape), transposed;
  transpose_hidden_layers(shape, parameters, transposed);
  return backpropagate(shape, parameters, transposed.data(), rows, row_indices, std::ssize(row_indices), scratch.data(),
                       gradient);
}

double advance_chain(const NetworkShape& shape, const Chain& chain, const float* precision, const NetworkRows& rows,
                     RowIndices row_indices, const Schedule& schedule, float* mean, int n_threads) {
  const Index size = count_parameter_rows(shape) * n_units, batch = schedule.batch_rows;
  std::vector<Shard> shards = split_batch(shape, batch);
  n_threads = static_cast<int>(std::clamp<Index>(n_threads, 1, std::ssize(shards)));
  const Blocks segments = Blocks::with_max_count(n_threads, size, n_units);  // the update is elementwise
  // The products read the parameters far more often than anything else, so they are aligned to cache lines.
  Aligned<float> parameters(chain.parameters, chain.parameters + size), transposed;
  std::vector<Aligned<float>> scratch(n_threads, allocate_scratch(shape));
  Index step = schedule.first_step;

  const LoopBody add_shard_gradient = [&](Index shard_index, int thread) {
    Shard& shard = shards[shard_index];
    const std::span shard_rows(shard.row_indices);
    copy_cyclically(row_indices, step * batch + shard.first, shard_rows.first(shard.count));
    copy_cyclically(row_indices, (step + 1) * batch + shard.first, shard_rows.subspan(shard.count));
    shard.loss += backpropagate(shape, parameters.data(), transposed.data(), rows, shard_rows, shard.count,
                                scratch[thread].data(), shard.gradient.data());
  };
  const LoopBody update_segment = [&](Index segment, int) {
    const Index first = segments.first(segment), count = segments.length(segment);
    merge_gradients(shards, first, first + count);
    const SamplerStep sampler_step{1.0f / static_cast<float>(batch),
                                   schedule.prior_scale,
                                   schedule.rate,
                                   schedule.noise,
                                   schedule.floor,
                                   1.0f / momentum_steps,
                                   1.0f / static_cast<float>(std::min(step + 1, square_steps)),
                                   static_cast<std::uint32_t>(schedule.seed + step * size + first)};
    training_kernels().update_parameters(sampler_step, precision + first, count, &shards[0].gradient[first],
                                         &parameters[first], chain.momentum + first, chain.square + first,
                                         mean + first);
  };

  std::fill_n(mean, size, 0.0f);
  run_with_team(n_threads, [&] {
    for (; step < schedule.first_step + schedule.n_steps; ++step) {
      transpose_hidden_layers(shape, parameters.data(), transposed);
      parallel_for(std::ssize(shards), n_threads, add_shard_gradient);
      parallel_for(segments.count(), n_threads, update_segment);
    }
  });
  double loss = 0;
  for (const Shard& shard : shards) loss += shard.loss;
  std::ranges::copy(parameters, chain.parameters);
  std::transform(mean, mean + size, mean, [&](float total) { return total / static_cast<float>(schedule.n_steps); });
  return loss / static_cast<double>(schedule.n_steps * batch);
}

}  // namespace steelyard
