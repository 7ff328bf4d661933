// Composition of stage logits into ratios and weights, for entire columns.
#pragma once

#include <string_view>

#include "core/columns.hpp"
#include "simd/compose.hpp"

namespace steelyard {

// `stage_max` is infinite for no cap. Throws std::invalid_argument for an unknown mode or a value out of range.
Factor make_factor(std::string_view mode, double temperature, double stage_max, double power, double offset);

// Fills `out`, which is contiguous. `inputs` has one column of logits per factor, and then the prior if there is one.
// Returns the first invalid row as the kernels do, or -1.
Index compose(const RatioSpec& spec, const Columns& inputs, void* out, bool out_is_double, int n_threads);

}  // namespace steelyard
