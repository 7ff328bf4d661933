// Composition of stage logits into ratios and weights, for a block of rows.
#pragma once

#include "simd/columns.hpp"

namespace steelyard {

// A logit f gives the factor e^f, e^-f, 1 / sigmoid(f), sigmoid(f) or 1.
enum class Mode { lr, inverse_lr, deep_efficiency, direct, identity };

// One stage's contribution to the log ratio: offset + power * min(log mode(logit * inverse_temperature), log_max).
struct Factor {
  Mode mode;
  double inverse_temperature;
  double log_max;
  double power;
  double offset;
};

struct RatioSpec {
  const Factor* factors;
  Index n_factors;
  double max_ratio;  // infinite for no cap
  double scale;
  bool as_log;
};

// Writes prior * scale * min(ratio, max_ratio), or with `as_log` the log of the capped ratio alone. `logits` has one
// pointer per factor, and `prior` may be null. Stages are summed as logs in double, so large ones may cancel.
// Stops at the first row whose log ratio is NaN or whose prior is not finite, and returns it; or else -1.
template <class In, class Out>
using Compose = Index (*)(const RatioSpec& spec, const In* const* logits, const In* prior, Index n_rows, Out* out);

struct ComposeKernels {
  Compose<double, double> compose;
  Compose<double, float> compose_to_floats;
  Compose<float, float> compose_floats;
};

STEELYARD_DECLARE_KERNELS(ComposeKernels, compose_kernels)

}  // namespace steelyard
