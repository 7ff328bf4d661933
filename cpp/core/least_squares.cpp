#include "core/least_squares.hpp"

#include <limits>
#include <numeric>
#include <stdexcept>
#include <string>

#include "core/normal_equations.hpp"
#include "core/parallel.hpp"
#include "core/reader.hpp"

namespace steelyard {
namespace {

// Double precision suffices while the normal matrix, scaled to a unit diagonal, has no eigenvalue much below this.
constexpr double min_eigenvalue = 1e-5;
// Beyond this and its inverse, products of sums may overflow or underflow.
constexpr double max_magnitude = 1e140;
// A column is dependent if its residual on the others is below 1e-13 of its norm, or below its rounding error.
constexpr double min_residual = 1e-26;
// Signed weights have cancelled if a pivot is below this fraction of its value under |w|.
constexpr double min_net_fraction = 1e-14;
constexpr Index sampled_rows = 32;
constexpr Index max_doubles_in_sums = Index{1} << 22;

double square(double value) { return value * value; }

// Returns the power of two that scales `size` to about 1.
double get_unit_scale(double size) {
  return size > 0 && std::isfinite(size) ? std::ldexp(1.0, std::clamp(-std::ilogb(size), -1022, 1022)) : 1;
}

// Calls use(fit, sums) with the sums of each fit, given those of each part. Parts are added and never subtracted from a
// total, because one fold with large weights would cause cancellation.
template <class Number, class Part, class Use>
void for_each_fit(Index n_folds, Index size, Part part, Use use) {
  if (n_folds == 0) return use(0, part(0));
  std::vector<Number> later(n_folds * size), earlier(size), others(size);
  for (Index f = n_folds - 1; f > 0; --f) {
    const Number* sums = part(f);
    for (Index i = 0; i < size; ++i) later[(f - 1) * size + i] = later[f * size + i] + sums[i];
  }
  for (Index f = 0; f < n_folds; ++f) {
    const Number* sums = part(f);
    for (Index i = 0; i < size; ++i) {
      others[i] = earlier[i] + later[f * size + i];
      earlier[i] = earlier[i] + sums[i];
    }
    use(f, others.data());
  }
}

class Solver {
 public:
  Solver(const LeastSquares& problem, int n_threads, double* solutions)
      : problem_(problem),
        n_threads_(n_threads),
        n_rows_(problem.features.n_rows),
        n_weights_(std::ssize(problem.weights)),
        n_responses_(std::ssize(problem.responses)),
        first_feature_(problem.intercept),
        n_unknowns_(first_feature_ + problem.features.n_columns()),
        m_(n_unknowns_ + n_responses_),
        parts_(problem.folds.empty() ? std::vector<RowRange>{{nullptr, 0, n_rows_}} : problem.folds),
        solutions_(solutions),
        factorizations_(problem.n_fits() * n_weights_) {
    columns_.reserve(m_);
    if (problem.intercept) columns_.push_back(make_ones_column());
    columns_.insert(columns_.end(), problem.features.columns.begin(), problem.features.columns.end());
    columns_.insert(columns_.end(), problem.responses.begin(), problem.responses.end());
  }

  std::vector<Factorization> run() && {
    const Frame frame = make_sampled_frame();
    if (should_run_pilot() && is_pilot_ill_conditioned(frame)) {
      solve_double_double(0);
      return std::move(factorizations_);
    }
    const Index size = get_sums_size(m_), group = std::max<Index>(1, max_doubles_in_sums / (size * std::ssize(parts_)));
    for (Index first = 0; first < n_weights_; first += group) {
      const ColumnSpan weights = problem_.weights.subspan(first, std::min(group, n_weights_ - first));
      std::vector<std::vector<double>> sums;
      for (RowRange rows : parts_)
        sums.push_back(compute_gram_sums(columns_, frame.shift.data(), weights, rows, n_threads_));
      std::vector<char> solved(weights.size(), true);
      parallel_for(std::ssize(weights), n_threads_, [&](Index b, int) {
        for_each_fit<double>(
            std::ssize(problem_.folds), size, [&](Index part) { return &sums[part][b * size]; },
            [&](Index fit, const double* total) {
              solved[b] = solved[b] && try_solve_double(total, frame, fit * n_weights_ + first + b);
            });
      });
      for (Index b = 0; b < std::ssize(weights); ++b) {
        if (!solved[b]) solve_double_double(first + b);
      }
    }
    return std::move(factorizations_);
  }

 private:
  // Shifts by the mean of a few rows. A poor shift makes a column resemble the intercept, which `try_solve_double`
  // detects.
  Frame make_sampled_frame() const {
    Frame frame{std::vector<double>(m_), std::vector<double>(m_, 1)};
    if (!problem_.intercept) return frame;
    const Index count = std::min(sampled_rows, n_rows_), step = n_rows_ / count;
    double total = 0;
    for (Index row = step / 2; row < count * step; row += step) {
      const double weight = std::abs(read_value(problem_.weights[0], row));
      if (weight == 0) continue;
      total += weight;
      const double fraction = weight / total;
      for (Index c = 1; c < m_; ++c) frame.shift[c] += fraction * (read_value(columns_[c], row) - frame.shift[c]);
    }
    return frame;
  }

  // Shifts by the row of maximum weight, about which a sum of squares is at most n + 1 times that about the mean. A
  // column whose scale is as large as its offset is not shifted. Most remaining shifts are then exact, so their sums
  // are cheaper.
  Frame make_exact_frame(Index b, bool& is_signed) const {
    const Column weights = problem_.weights[b];
    Index max_weight_row = 0;
    double max_weight = 0;
    for (Index row = 0; row < n_rows_; ++row) {
      const double weight = read_value(weights, row);
      is_signed |= weight < 0;
      if (!(std::abs(weight) <= max_weight)) {
        if (!std::isfinite(weight)) throw std::overflow_error("a weight is not finite");
        max_weight = std::abs(weight), max_weight_row = row;
      }
    }
    if (max_weight == 0) throw std::domain_error(describe_weights(b) + " must not all be zero");
    Frame frame{std::vector<double>(m_), {}, get_unit_scale(max_weight)};
    for (Index c = 1; problem_.intercept && c < m_; ++c) frame.shift[c] = read_value(columns_[c], max_weight_row);
    frame.scale = compute_max_deviations(columns_, frame, weights, n_rows_, n_threads_);
    const double min_scale = std::sqrt(problem_.ridge) * std::sqrt(frame.weight_scale);
    for (Index c = 0; c < m_; ++c) {
      if (std::abs(frame.shift[c]) / 2 <= frame.scale[c] && std::isfinite(frame.scale[c])) frame.shift[c] = 0;
      frame.scale[c] = get_unit_scale(std::max(frame.scale[c], is_feature(c) ? min_scale : 0));
    }
    return frame;
  }

  bool is_feature(Index c) const { return c >= first_feature_ && c < n_unknowns_; }

  std::string describe_weights(Index b) const {
    return n_weights_ == 1 ? "weights" : "weight vector " + std::to_string(b);
  }

  double get_penalty(const Frame& frame, Index c) const {
    return is_feature(c) ? problem_.ridge * frame.weight_scale * frame.scale[c] * frame.scale[c] : 0;
  }

  template <class Number>
  double get_magnitude(const Number* sums, const Frame& frame, Index c) const {
    return to_double(sums[m_ * m_ + c]) + get_penalty(frame, c);
  }

  // Returns the pivot at or below which a column is considered dependent.
  template <class Number>
  double compute_dependence_floor(const Number* sums, const Frame& frame, Index c) const {
    constexpr double eps = std::numeric_limits<double>::epsilon(), eps32 = std::numeric_limits<float>::epsilon();
    const double shifted = to_double(sums[m_ * m_ + c]), offset = frame.shift[c] * frame.scale[c] / frame.scale[0];
    const double unshifted = shifted + square(offset) * to_double(sums[m_ * m_]);
    // A column of few distinct values far from zero is within rounding error by this measure, so the other columns must
    // also explain it.
    const double rounding = std::min(square(2 * (columns_[c].is_double ? eps : eps32)) * unshifted, 1e-6 * shifted);
    return std::max({std::numeric_limits<double>::min(), min_residual * shifted, rounding,
                     shifted > 0 ? square(eps / 2) * unshifted : 0});
  }

  // One more right-hand side follows the responses: noise, whose solution grows as 1 / (minimum eigenvalue).
  template <class Number>
  NormalEquations<Number> factorize_sums(const Number* sums, const Frame& frame, const std::vector<double>& floors,
                                         std::vector<Index> order, Index n_ordered) const {
    const auto entry = [&](Index i, Index j) {
      if (j == m_) return Number{std::sin(square(i + 1.0)) * std::sqrt(get_magnitude(sums, frame, i))};
      return i == j ? sums[i * m_ + i] + Number{get_penalty(frame, i)} : sums[std::min(i, j) * m_ + std::max(i, j)];
    };
    return {entry, n_responses_ + 1, floors, std::move(order), n_ordered};
  }

  std::vector<Index> make_identity_order() const {
    std::vector<Index> order(n_unknowns_);
    std::iota(order.begin(), order.end(), 0);
    return order;
  }

  bool try_solve_double(const double* sums, const Frame& frame, Index slot) {
    std::vector<double> floors(n_unknowns_);
    for (Index c = 0; c < m_; ++c) {
      const double size = get_magnitude(sums, frame, c);
      if (!(size < max_magnitude && size > 1 / max_magnitude)) return false;
      if (c < n_unknowns_) {
        floors[c] = std::max(min_eigenvalue * size, compute_dependence_floor(sums, frame, c));
      } else if (problem_.intercept && square(sums[c]) / sums[0] > (1 - min_eigenvalue) * size) {
        return false;  // the shift is far from this response's mean
      }
    }
    const auto equations = factorize_sums(sums, frame, floors, make_identity_order(), n_unknowns_);
    if (equations.rank() < n_unknowns_) return false;
    const auto x = equations.solve(problem_.with_inverse);
    for (Index c = 0; c < n_unknowns_; ++c) {
      if (std::abs(x(c, n_responses_)) * std::sqrt(get_magnitude(sums, frame, c)) * min_eigenvalue > 1) return false;
    }
    store_solution(equations, x, frame, slot);
    return true;
  }

  // On a long, wide table the pilot costs a small fraction of the double-precision pass that it may save.
  bool should_run_pilot() const {
    return n_unknowns_ >= 128 && n_rows_ >= 24 * m_ && n_weights_ == 1 && problem_.folds.empty() && problem_.ridge == 0;
  }

  // Searches the first rows for a column that is a linear combination of earlier ones, and evaluates that combination
  // on every row. No pivot exceeds its residual, so if that is small, `try_solve_double` must fail.
  bool is_pilot_ill_conditioned(const Frame& frame) const {
    const auto sums =
        compute_gram_sums(columns_, frame.shift.data(), problem_.weights, {nullptr, 0, m_ + 64}, n_threads_);
    std::vector<double> floors(n_unknowns_);
    for (Index c = 0; c < n_unknowns_; ++c) floors[c] = 1e-4 * min_eigenvalue * get_magnitude(sums.data(), frame, c);
    const auto equations = factorize_sums(sums.data(), frame, floors, make_identity_order(), n_unknowns_);
    const Index k = equations.rank();
    if (k == n_unknowns_) return false;
    const auto x = equations.solve(false);
    std::vector<double> combination(k + 1, -1);
    for (Index c = 0; c < k; ++c) combination[c] = x(c, 0);
    return compute_relative_residual(ColumnSpan(columns_).first(k + 1), frame.shift.data(), combination.data(),
                                     problem_.weights[0], n_rows_, n_threads_) < min_eigenvalue;
  }

  // Under signed weights a small pivot can mean dependent columns or weights that cancel. The rank is therefore found
  // under |w|, and the same columns must keep positive pivots under w.
  void solve_double_double(Index b) {
    bool is_signed = false;
    const Frame frame = make_exact_frame(b, is_signed);
    const Index size = get_sums_size(m_);
    std::vector<std::vector<DoubleDouble>> parts;
    for (RowRange rows : parts_) {
      auto& sums =
          parts.emplace_back(compute_double_double_sums(columns_, frame, problem_.weights[b], true, rows, n_threads_));
      if (!std::all_of(sums.begin(), sums.end(), [](DoubleDouble sum) { return std::isfinite(sum.hi); })) {
        throw std::overflow_error("a sum is not finite");
      }
      if (is_signed) {
        const auto with_signs =
            compute_double_double_sums(columns_, frame, problem_.weights[b], false, rows, n_threads_);
        sums.insert(sums.end(), with_signs.begin(), with_signs.end());
      }
    }
    const auto solve_fit = [&](Index fit, const DoubleDouble* sums) {
      std::vector<double> floors(n_unknowns_);
      for (Index c = 0; c < n_unknowns_; ++c) floors[c] = compute_dependence_floor(sums, frame, c);
      auto equations = factorize_sums(sums, frame, floors, make_identity_order(), first_feature_);
      const Index rank = equations.rank();
      if (rank < first_feature_) throw std::domain_error(describe_weights(b) + " must not be zero outside one fold");
      if (is_signed) {
        std::vector<double> net_floors(n_unknowns_, std::numeric_limits<double>::infinity());
        for (Index k = 0; k < rank; ++k) {
          const Index c = equations.order()[k];
          net_floors[c] = std::max(min_net_fraction * equations.pivot(k), 1e-3 * floors[c]);
        }
        equations = factorize_sums(sums + size, frame, net_floors, equations.order(), n_unknowns_);
        if (equations.rank() < rank) {
          throw std::domain_error("with the negative entries of " + describe_weights(b) +
                                  ", the normal matrix X'WX is not positive definite, so the squared error has no "
                                  "single minimum");
        }
      }
      auto x = equations.solve(problem_.with_inverse);
      // A contribution to a dependent column that is below that column's floor is rounding noise.
      for (Index k = first_feature_; k < rank; ++k) {
        const double size_k = get_magnitude(sums, frame, equations.order()[k]);
        for (Index j = rank; j < n_unknowns_; ++j) {
          if (square(x(k, j - rank).hi) * size_k <= floors[equations.order()[j]]) x.set(k, j - rank, {});
        }
      }
      store_solution(equations, x, frame, fit * n_weights_ + b);
    };
    for_each_fit<DoubleDouble>(
        std::ssize(problem_.folds), std::ssize(parts[0]), [&](Index part) { return parts[part].data(); }, solve_fit);
  }

  // Transforms a solution from `frame` to the original coordinates, and stores it.
  template <class Number>
  void store_solution(const NormalEquations<Number>& equations, const SmallMatrix<Number>& x, const Frame& frame,
                      Index slot) {
    const std::vector<Index>& order = equations.order();
    const Index rank = equations.rank(), n_dependent = n_unknowns_ - rank;
    const Index size = (1 + problem_.features.n_columns()) * n_responses_;
    double* out = solutions_ + slot * size;
    std::fill_n(out, size, 0.0);
    for (Index y = 0; y < n_responses_; ++y) {
      const double scale = frame.scale[n_unknowns_ + y];
      Number intercept{};
      for (Index k = 0; k < rank; ++k) {
        const Index c = order[k];
        const Number value = x(k, n_dependent + y);
        if (is_feature(c)) out[(1 + c - first_feature_) * n_responses_ + y] = to_double(value) * frame.scale[c] / scale;
        intercept = intercept + value * Number{(is_feature(c) ? -frame.shift[c] : 1) * frame.scale[c]};
      }
      if (problem_.intercept) out[y] = to_double(intercept + Number{frame.shift[n_unknowns_ + y] * scale}) / scale;
    }

    Factorization& stored = factorizations_[slot];
    stored = {};
    if (n_dependent == 0 && !problem_.with_inverse) return;
    stored = {true, rank, order, frame.shift, {}};
    const Index noise = n_dependent + n_responses_;
    for (Index k = 0; k < rank; ++k) {
      for (Index j = 0; j < x.n_columns(); ++j) {
        if (j == noise) continue;
        const double unit =
            j > noise ? 1 / std::sqrt(frame.weight_scale) : frame.scale[j < n_dependent ? order[rank + j] : rank + j];
        stored.solved.push_back(to_double(x(k, j)) * frame.scale[order[k]] / unit);
      }
    }
  }

  const LeastSquares& problem_;
  const int n_threads_;
  const Index n_rows_, n_weights_, n_responses_, first_feature_, n_unknowns_, m_;
  const std::vector<RowRange> parts_;
  std::vector<Column> columns_;  // the intercept's, the features and the responses: m_ in all
  double* const solutions_;
  std::vector<Factorization> factorizations_;
};

}  // namespace

std::vector<Factorization> solve_least_squares(const LeastSquares& problem, int n_threads, double* solutions) {
  return Solver(problem, n_threads, solutions).run();
}

}  // namespace steelyard
