#include "core/compose.hpp"

#include <cmath>
#include <sstream>
#include <stdexcept>
#include <string>
#include <type_traits>

#include "core/parallel.hpp"
#include "core/reader.hpp"

namespace steelyard {
namespace {

constexpr std::string_view mode_names[] = {"LR", "inverse-LR", "DeepEfficiency", "direct", "identity"};
constexpr Index rows_in_cache = 384;  // a multiple of every instruction set's unrolled vector width

void require(bool condition, const char* rule, double value) {
  if (condition) return;
  std::ostringstream message;
  message << rule << ", got " << value;
  throw std::invalid_argument(message.str());
}

Mode parse_mode(std::string_view name) {
  const auto match = std::find(std::begin(mode_names), std::end(mode_names), name);
  if (match != std::end(mode_names)) return static_cast<Mode>(match - std::begin(mode_names));
  std::string message = "mode must be one of ";
  for (const auto known : mode_names) message.append(known).append(", ");
  throw std::invalid_argument(message.append("got '").append(name).append("'"));
}

template <class T>
bool is_array_of(const Column& column) {
  return column.is_double == std::is_same_v<T, double> && column.stride == sizeof(T);
}

// Composes rows [first, end), where `inputs` are the logits and then any prior. Returns the first invalid row, or -1.
// Only doubles can be read through a buffer.
template <class In, class Out>
Index compose_rows(Compose<In, Out> kernel, const RatioSpec& spec, const std::vector<Column>& inputs, Index first,
                   Index end, Out* out) {
  const bool in_place = std::all_of(inputs.begin(), inputs.end(), is_array_of<In>);
  const Index n_inputs = std::ssize(inputs), step = in_place ? end - first : rows_in_cache;
  std::vector<double> buffer(in_place ? 0 : n_inputs * step);
  std::vector<const In*> values(spec.n_factors + 1);
  for (Index row = first; row < end; row += step) {
    const Index n = std::min(step, end - row);
    for (Index c = 0; c < n_inputs; ++c) {
      if (is_array_of<In>(inputs[c])) {
        values[c] = reinterpret_cast<const In*>(inputs[c].data) + row;
      } else if constexpr (std::is_same_v<In, double>) {
        values[c] = read_doubles(inputs[c], row, n, &buffer[c * step]);
      }
    }
    if (const Index invalid_row = kernel(spec, values.data(), values.back(), n, out + row); invalid_row >= 0)
      return row + invalid_row;
  }
  return -1;
}

}  // namespace

Factor make_factor(std::string_view mode, double temperature, double stage_max, double power, double offset) {
  require(temperature > 0 && std::isnormal(temperature), "temperature must be positive and finite", temperature);
  require(stage_max > 0, "stage_max must be positive", stage_max);
  require(std::isfinite(power), "power must be finite", power);
  require(std::isfinite(offset), "offset must be finite", offset);
  // A power of 0 gives 1 even for an infinite logit.
  return {power == 0 ? Mode::identity : parse_mode(mode), 1 / temperature, std::log(stage_max), power, offset};
}

Index compose(const RatioSpec& spec, const Columns& inputs, void* out, bool out_is_double, int n_threads) {
  require(spec.max_ratio > 0, "max_ratio must be positive", spec.max_ratio);
  const ComposeKernels& kernels = compose_kernels();
  const bool are_floats = std::all_of(inputs.columns.begin(), inputs.columns.end(), is_array_of<float>);
  // Long blocks keep threads from waiting on each other's page faults in a new output array.
  const Blocks blocks = Blocks::with_max_count(n_threads > 1 ? std::min<Index>(4 * Index{n_threads}, 256) : 1,
                                               inputs.n_rows, rows_in_cache);
  std::vector<Index> first_invalid(blocks.count());
  parallel_for(blocks.count(), n_threads, [&](Index block, int) {
    const auto run = [&](auto kernel, auto* typed_out) {
      const Index first = blocks.first(block);
      return compose_rows(kernel, spec, inputs.columns, first, first + blocks.length(block), typed_out);
    };
    first_invalid[block] = out_is_double ? run(kernels.compose, static_cast<double*>(out))
                           : are_floats  ? run(kernels.compose_floats, static_cast<float*>(out))
                                         : run(kernels.compose_to_floats, static_cast<float*>(out));
  });
  const auto match = std::find_if(first_invalid.begin(), first_invalid.end(), [](Index row) { return row >= 0; });
  return match == first_invalid.end() ? -1 : *match;
}

}  // namespace steelyard
