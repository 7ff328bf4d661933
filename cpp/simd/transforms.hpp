// Functions of one column of a block, and sums of columns.
#pragma once

#include <cstdint>

#include "simd/model.hpp"

namespace steelyard {

// Curves with the same knots. Each is value + slope * (x - knot), with x clamped to [first, last]. Unless `n_scanned`
// or `uses_position` is set, there is one curve, and its tables are indexed by search path.
struct CurveTables {
  Search search;
  const double* knot;
  const double* value;
  const double* slope;  // null for step functions
  const double* missing;
  double first, last;
  Index n_curves = 1, pitch = 0;  // from one curve's values and slopes to the next's
  Index n_scanned = 0;  // unless 0, the number of knots, which are then tried in order and index the tables themselves
  // Whether x is the result of `split_positions`, with the offsets at x + slot_pitch. NaN has the entry after the
  // knots.
  bool uses_position = false;
  const double* pairs = nullptr;  // the values and slopes again, interleaved
};

inline constexpr int max_scanned_knots = 5;

// Factor f is curve f, or else column f - n_curves.
struct PolynomialTables {
  const CurveTables* groups;
  const std::int32_t* columns;  // of the groups, or of their positions
  Index n_groups, n_curves;
  // A product is a weighted sum of factors, times further factors. Each of its two lists follows its length.
  const std::int32_t* products;
  const double* coefficients;
  Index n_products;
  double constant;
};

struct TransformKernels {
  void (*scale_column)(const double* x, double shift, double scale, Index n_rows, double* out);
  // Rounds x to float32, or to the nearest multiple of 1 / scale if that is within a relative `tolerance` of it. If |x|
  // >= `limit`, the result is x. `out` must not be `x`.
  void (*round_ties)(const double* x, double scale, double tolerance, double limit, Index n_rows, double* out);
  void (*evaluate_indicator)(const double* x, double value, Index n_rows, double* out);
  // For tables of one curve.
  void (*evaluate_curve)(const CurveTables& curve, const double* x, Index n_rows, double* out);
  // Replaces each position in `fractions` by its fractional part, and writes twice its integer part to `offsets`, as
  // the bits of an int64. That is an index into `CurveTables::pairs`.
  void (*split_positions)(double last_entry, Index n_rows, double* fractions, double* offsets);
  // `scratch` holds model_row_padding values per curve.
  void (*evaluate_polynomial)(const PolynomialTables& polynomial, const double* const* columns, Index n_rows,
                              double* out, double* scratch);
  // offset + weights @ columns, clipped to [low, high]. NaN stays NaN.
  void (*sum_columns)(const double* const* columns, const double* weights, Index n_columns, double offset, double low,
                      double high, Index n_rows, double* out);
  // Counts the rows with a value out of range, where column c starts at columns[c * pitch].
  Index (*count_outside)(const double* columns, Index pitch, const double* lows, const double* highs, Index n_columns,
                         Index n_rows);
  Index (*count_leading_finite)(const double* x, Index n_rows);
};

STEELYARD_DECLARE_KERNELS(TransformKernels, transform_kernels)

}  // namespace steelyard
