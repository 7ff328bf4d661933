// Symmetric elimination with diagonal pivoting, in double or double-double.
#pragma once

#include <algorithm>
#include <cmath>
#include <type_traits>
#include <vector>

#include "simd/least_squares.hpp"

namespace steelyard {

inline double to_double(double value) { return value; }
inline double to_double(DoubleDouble value) { return value.hi; }

// A zero-initialized matrix, laid out for LeastSquaresKernels' elimination.
template <class Number>
class SmallMatrix {
 public:
  SmallMatrix(Index n_rows, Index n_columns)
      : n_columns_(n_columns),
        pitch_(n_columns + row_padding),
        plane_(n_rows * pitch_),
        values_(plane_ * (is_double_double ? 2 : 1)) {}

  Index n_columns() const { return n_columns_; }

  Number operator()(Index i, Index j) const {
    if constexpr (is_double_double) {
      return {values_[i * pitch_ + j], values_[plane_ + i * pitch_ + j]};
    } else {
      return values_[i * pitch_ + j];
    }
  }

  void set(Index i, Index j, Number value) {
    values_[i * pitch_ + j] = to_double(value);
    if constexpr (is_double_double) values_[plane_ + i * pitch_ + j] = value.lo;
  }

  // From column `start` on, subtracts factors[j] times row `first + j` from row i, for each j below `count`.
  void eliminate(Index i, Index start, const Number* factors, Index first, Index count) {
    if (count == 0) return;
    const MatrixRows rows{&values_[first * pitch_ + start], pitch_, plane_, count};
    if constexpr (is_double_double) {
      least_squares_kernels().eliminate_double_double(&values_[i * pitch_ + start], n_columns_ - start, factors, rows);
    } else {
      least_squares_kernels().eliminate(&values_[i * pitch_ + start], n_columns_ - start, factors, rows);
    }
  }

 private:
  static constexpr bool is_double_double = std::is_same_v<Number, DoubleDouble>;
  Index n_columns_, pitch_, plane_;
  std::vector<double> values_;
};

// Factors G = R' inverse(diag R) R with R upper triangular, over as many of G's columns as are independent.
// A pivot, diag R, is the sum of squares that the earlier columns leave unexplained.
template <class Number>
class NormalEquations {
 public:
  // `entry(i, j)` is G for j < n_unknowns, and then the right-hand sides. Each step takes the column whose pivot
  // most exceeds its floor, until none does. The first `n_ordered` of `order` are taken in that order instead.
  template <class Entry>
  NormalEquations(Entry entry, Index n_right_hand_sides, const std::vector<double>& floors, std::vector<Index> order,
                  Index n_ordered)
      : order_(std::move(order)), n_unknowns_(std::ssize(order_)), r_(n_unknowns_, n_unknowns_ + n_right_hand_sides) {
    std::vector<Number> residuals(n_unknowns_), factors(n_unknowns_);
    for (Index j = 0; j < n_unknowns_; ++j) residuals[j] = entry(j, j);
    const auto margin = [&](Index column) { return to_double(residuals[column]) / floors[column]; };
    for (Index k = 0; k < n_unknowns_; ++k) {
      Index best = k;
      double best_margin = margin(order_[k]);
      for (Index j = k + 1; k >= n_ordered && j < n_unknowns_; ++j) {
        if (const double other = margin(order_[j]); other > best_margin) best = j, best_margin = other;
      }
      if (!(best_margin > 1)) break;
      std::swap(order_[k], order_[best]);
      for (Index i = 0; i < k; ++i) {
        const Number above = r_(i, best);
        r_.set(i, best, r_(i, k));
        r_.set(i, k, above);
        factors[i] = above * inverse_pivots_[i];
      }
      for (Index j = k; j < r_.n_columns(); ++j) r_.set(k, j, entry(order_[k], j < n_unknowns_ ? order_[j] : j));
      r_.eliminate(k, k, factors.data(), 0, k);
      const Number inverse = inverse_pivots_.emplace_back(Number{1} / r_(k, k));
      for (Index j = k + 1; j < n_unknowns_; ++j) {
        residuals[order_[j]] = residuals[order_[j]] - r_(k, j) * inverse * r_(k, j);
      }
    }
  }

  Index rank() const { return std::ssize(inverse_pivots_); }
  // The independent columns, then the others.
  const std::vector<Index>& order() const { return order_; }
  double pivot(Index k) const { return to_double(r_(k, k)); }

  // Row k is for column order()[k], k < rank(). The columns are the coefficients that reproduce each dependent column,
  // then those for each right-hand side, then, with `with_inverse`, T, for which the inverse of G is T T'.
  SmallMatrix<Number> solve(bool with_inverse) const {
    const Index n = rank(), n_right_hand_sides = r_.n_columns() - n;
    SmallMatrix<Number> x(n, n_right_hand_sides + (with_inverse ? n : 0));
    std::vector<Number> factors(n);
    for (Index k = n - 1; k >= 0; --k) {
      for (Index j = 0; j < n_right_hand_sides; ++j) x.set(k, j, r_(k, n + j));
      if (with_inverse) x.set(k, n_right_hand_sides + k, Number{std::sqrt(pivot(k))});
      for (Index j = k + 1; j < n; ++j) factors[j - k - 1] = r_(k, j);
      x.eliminate(k, 0, factors.data(), k + 1, n - k - 1);
      for (Index j = 0; j < x.n_columns(); ++j) x.set(k, j, x(k, j) * inverse_pivots_[k]);
    }
    return x;
  }

 private:
  std::vector<Index> order_;
  Index n_unknowns_;
  SmallMatrix<Number> r_;
  std::vector<Number> inverse_pivots_;
};

}  // namespace steelyard
