// Piecewise-linear curves, alone and as the factors of a polynomial.
#include <algorithm>
#include <bit>
#include <map>
#include <memory>
#include <numeric>
#include <optional>

#include "core/search.hpp"
#include "core/steps.hpp"
#include "simd/transforms.hpp"

namespace steelyard {
namespace {

using Inputs = const double* const*;

struct Curve {
  Index column;
  DoubleSpan knots, values;
  double missing;
};

// Curves with the same knots. It owns the memory that its tables point to.
class CurveGroup {
 public:
  // With `uses_position` the input is a fractional knot index instead of the column's value.
  CurveGroup(std::span<const Curve> curves, bool uses_position) {
    const DoubleSpan knots = curves.front().knots;
    const Index n_knots = std::ssize(knots), n_curves = std::ssize(curves);
    require(n_knots > 0 && are_all_finite(knots), "a curve must be finite, and have at least one knot");
    require(std::ranges::adjacent_find(knots, std::greater_equal()) == knots.end(), "a curve's knots must increase");
    const bool is_scanned = !uses_position && n_knots <= max_scanned_knots;
    if (!uses_position && !is_scanned) cuts_.emplace(knots.subspan(1));
    const auto depth = static_cast<int>(std::bit_width(knots.size() - !uses_position));
    const Index size = is_scanned ? n_knots : SortedCuts::get_table_size(depth), pitch = 2 * size;
    numbers_.resize(size + n_curves * (2 * pitch + 1));
    double *const knot = numbers_.data(), *const value = knot + size, *const slope = value + size;
    double *const pairs = value + n_curves * pitch, *const missing = pairs + n_curves * pitch;
    for (Index k = 0; k < n_knots; ++k) {
      const Index index = cuts_ ? cuts_->get_path(k) : k;
      knot[index] = knots[k];
      for (Index c = 0; c < n_curves; ++c) {
        const DoubleSpan values = curves[c].values;
        double* const pair = pairs + c * pitch + 2 * index;
        value[c * pitch + index] = pair[0] = values[k];
        if (k + 1 == n_knots) continue;
        const double rise = values[k + 1] - values[k];
        slope[c * pitch + index] = pair[1] = uses_position ? rise : rise / (knots[k + 1] - knots[k]);
      }
    }
    require(are_all_finite(numbers_), "a curve must be finite");
    std::ranges::transform(curves, missing, &Curve::missing);
    for (Index c = 0; uses_position && c < n_curves; ++c) {
      value[c * pitch + n_knots] = pairs[c * pitch + 2 * n_knots] = missing[c];
    }
    const Search search = cuts_ ? cuts_->search() : Search{nullptr, nullptr, depth};
    const Index n_scanned = is_scanned ? n_knots : 0;
    tables = {search,       knot,     value, slope,     missing,       knots.front(),
              knots.back(), n_curves, pitch, n_scanned, uses_position, pairs};
  }
  CurveGroup(CurveGroup&&) = default;

  double nanoseconds_per_row() const { return (cuts_ ? 0.6 : 0) + 0.3 * static_cast<double>(tables.n_curves); }

  CurveTables tables;

 private:
  std::optional<SortedCuts> cuts_;
  Aligned<double> numbers_;
};

std::vector<Curve> unpack_curves(const CurveArrays& arrays, Index n_inputs) {
  const std::size_t n_curves = arrays.column.size();
  require(arrays.n_knots.size() == n_curves && arrays.missing.size() == n_curves &&
              arrays.values.size() == arrays.knots.size(),
          "a polynomial's curves must have arrays of matching lengths");
  std::vector<Curve> curves;
  for (std::size_t c = 0, first = 0; c < n_curves; first += arrays.n_knots[c++]) {
    const auto n = static_cast<std::size_t>(arrays.n_knots[c]);
    require(n <= arrays.knots.size() - first, "a curve's knots are out of range");
    require(arrays.column[c] >= 0 && arrays.column[c] < n_inputs, "a curve's column is out of range");
    curves.push_back(
        {arrays.column[c], arrays.knots.subspan(first, n), arrays.values.subspan(first, n), arrays.missing[c]});
  }
  require(are_all_finite(arrays.knots), "a curve must be finite");
  return curves;
}

class Polynomial {
 public:
  Polynomial(IndexSpan factors, DoubleSpan coefficients, const std::vector<Curve>& curves, Index n_inputs) {
    const std::size_t degree = factors.size() / std::max<std::size_t>(coefficients.size(), 1);
    require(degree * coefficients.size() == factors.size(), "a polynomial must have a row of factors per coefficient");
    require(are_all_finite(coefficients), "a polynomial must be finite");
    const std::vector<std::int32_t> new_index = group_curves(curves, n_inputs);
    std::vector<std::int32_t> use_counts(curves.size() + n_inputs);
    std::vector<std::vector<std::int32_t>> terms(coefficients.size());
    for (std::size_t i = 0; i < factors.size(); ++i) {
      const std::int32_t factor = factors[i];
      require(factor >= -1 && factor < std::ssize(use_counts), "a polynomial's factor is out of range");
      if (factor < 0) continue;
      terms[i / degree].push_back(factor < std::ssize(curves) ? new_index[factor] : factor);
      ++use_counts[terms[i / degree].back()];
    }
    // Terms that differ only in their least used factor share one product.
    std::map<std::vector<std::int32_t>, std::vector<std::pair<std::int32_t, double>>> sums;
    double constant = 0;
    for (std::size_t t = 0; t < terms.size(); ++t) {
      std::vector<std::int32_t>& term = terms[t];
      std::ranges::sort(term, {}, [&](std::int32_t factor) { return std::pair(-use_counts[factor], factor); });
      if (term.empty()) {
        constant += coefficients[t];
      } else {
        sums[{term.begin(), term.end() - 1}].emplace_back(term.back(), coefficients[t]);
      }
    }
    for (const auto& [shared, sum] : sums) {
      products_.push_back(static_cast<std::int32_t>(sum.size()));
      for (const auto& [factor, coefficient] : sum) {
        products_.push_back(factor);
        coefficients_.push_back(coefficient);
      }
      products_.push_back(static_cast<std::int32_t>(shared.size()));
      products_.insert(products_.end(), shared.begin(), shared.end());
    }
    is_single_curve = curves.size() == 1 && products_ == std::vector{1, 0, 0} && coefficients_[0] == 1 && constant == 0;
    nanoseconds_per_row += 0.02 * static_cast<double>(products_.size());
    tables = {groups_.data(),   columns_.data(),      std::ssize(groups_), std::ssize(curves),
              products_.data(), coefficients_.data(), std::ssize(sums),    constant};
  }

  PolynomialTables tables;
  std::vector<Step::Position> positions;
  double nanoseconds_per_row = 0;
  bool is_single_curve;  // as most inputs of a network are; they are polynomials only to share their positions

 private:
  // Groups the curves that have the same column and knots. Returns each curve's new index.
  std::vector<std::int32_t> group_curves(const std::vector<Curve>& curves, Index n_inputs) {
    const auto before = [](const Curve& a, const Curve& b) {
      return a.column != b.column ? a.column < b.column : std::ranges::lexicographical_compare(a.knots, b.knots);
    };
    std::vector<std::int32_t> order(curves.size()), new_index(curves.size());
    std::iota(order.begin(), order.end(), 0);
    std::ranges::sort(order, before, [&](std::int32_t c) -> const Curve& { return curves[c]; });
    std::vector<Curve> sorted;
    for (const std::int32_t c : order) {
      new_index[c] = static_cast<std::int32_t>(sorted.size());
      sorted.push_back(curves[c]);
    }
    for (auto first = sorted.begin(), last = first; first != sorted.end(); first = last) {
      last = std::upper_bound(first, sorted.end(), *first, before);
      const bool uses_position = first->knots.size() > max_scanned_knots;
      const CurveGroup& added = owners_.emplace_back(std::span(first, last), uses_position);
      groups_.push_back(added.tables);
      columns_.push_back(
          static_cast<std::int32_t>(uses_position ? n_inputs + 2 * std::ssize(positions) : first->column));
      if (uses_position) positions.push_back({first->column, {first->knots.begin(), first->knots.end()}});
      nanoseconds_per_row += added.nanoseconds_per_row();
    }
    return new_index;
  }

  std::vector<CurveGroup> owners_;
  std::vector<CurveTables> groups_;
  std::vector<std::int32_t> columns_, products_;
  std::vector<double> coefficients_;
};

}  // namespace

Step make_curve_step(DoubleSpan knots, DoubleSpan values, double missing) {
  require(knots.size() == values.size(), "a curve must have one value per knot");
  const Curve single_curve{0, knots, values, missing};
  const auto curve = std::make_shared<const CurveGroup>(std::span(&single_curve, 1), false);
  return {1, 0, curve->nanoseconds_per_row(), [curve](Inputs in, Index n_rows, double* out, std::byte*) {
            transform_kernels().evaluate_curve(curve->tables, in[0], n_rows, out);
          }};
}

Step make_position_step(DoubleSpan knots) {
  std::vector<double> counts(knots.size());
  std::iota(counts.begin(), counts.end(), 0.0);
  const auto missing = static_cast<double>(knots.size());
  Step step = make_curve_step(knots, counts, missing);
  step.run = [missing, find_positions = step.run](Inputs in, Index n_rows, double* out, std::byte* scratch) {
    find_positions(in, n_rows, out, scratch);
    transform_kernels().split_positions(missing, n_rows, out, out + slot_pitch);
  };
  step.n_outputs = 2;
  return step;
}

Step make_polynomial_step(IndexSpan factors, DoubleSpan coefficients, const CurveArrays& curves, Index n_inputs) {
  const auto polynomial =
      std::make_shared<const Polynomial>(factors, coefficients, unpack_curves(curves, n_inputs), n_inputs);
  return {n_inputs, polynomial->tables.n_curves * model_row_padding * Index{sizeof(double)},
          polynomial->nanoseconds_per_row,
          [polynomial](Inputs in, Index n_rows, double* out, std::byte* scratch) {
            const PolynomialTables& tables = polynomial->tables;
            if (polynomial->is_single_curve) {
              return transform_kernels().evaluate_curve(*tables.groups, in[*tables.columns], n_rows, out);
            }
            transform_kernels().evaluate_polynomial(tables, in, n_rows, out, reinterpret_cast<double*>(scratch));
          },
          polynomial->positions};
}

}  // namespace steelyard
