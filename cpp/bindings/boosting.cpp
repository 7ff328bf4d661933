#include "core/train/boosting.hpp"

#include <algorithm>

#include "bindings/arrays.hpp"
#include "core/parallel.hpp"
#include "core/step.hpp"

namespace steelyard {
namespace {

template <class T>
bool are_all_between(const Dense<T>& values, double low, double high) {
  return std::ranges::all_of(std::span(values.data(), values.size()), [=](T x) { return x >= low && x <= high; });
}

// A booster that holds references to its validated arrays.
class BoundBooster {
 public:
  using Codes = py::array_t<std::uint8_t, py::array::f_style>;
  using Logits = py::array_t<float, py::array::c_style>;

  BoundBooster(Codes codes, Dense<float> y, Dense<float> weight, Logits logit)
      : codes_(codes), y_(y), weight_(weight), logit_(logit), booster_(validate_rows()) {}

  py::tuple add_trees(Dense<std::int32_t> columns, Dense<std::int32_t> first_rows, Index n_split_rows, float ridge,
                      float max_step, float rate, int n_threads) {
    require(columns.ndim() == 3 && columns.shape(1) >= 1 && columns.shape(1) <= max_tree_depth && columns.shape(2) >= 1,
            "columns must have shape (trees, depth, candidates), with a depth from 1 to 6");
    const Index n_trees = columns.shape(0), depth = columns.shape(1), n_candidates = columns.shape(2);
    require(first_rows.size() == n_trees, "first_rows must have an entry per tree");
    require(are_all_between(columns, 0, codes_.shape(1) - 1), "a column is out of range");
    require(n_split_rows > 0 && are_all_between(first_rows, 0, y_.size() - n_split_rows),
            "the rows that choose the splits must be training rows");
    require(ridge > 0 && max_step > 0, "ridge and max_step must be positive");
    Dense<std::int32_t> split_columns({n_trees, depth}), thresholds({n_trees, depth});
    Dense<float> values({n_trees, Index{1} << depth});
    std::int32_t *const column_data = split_columns.mutable_data(), *const threshold_data = thresholds.mutable_data();
    float* const value_data = values.mutable_data();
    {
      const py::gil_scoped_release released;
      run_with_team(n_threads, [&] {
        for (Index tree = 0; tree < n_trees; ++tree) {
          const Index first = tree * depth * n_candidates;
          booster_.add_tree({static_cast<int>(depth), n_candidates, columns.data() + first, first_rows.data()[tree],
                             n_split_rows, ridge, max_step, rate},
                            {column_data + tree * depth, threshold_data + tree * depth, value_data + (tree << depth)},
                            n_threads);
        }
      });
    }
    return py::make_tuple(split_columns, thresholds, values);
  }

 private:
  BoostingRows validate_rows() {
    require(codes_.ndim() == 2 && logit_.size() == codes_.shape(0), "each row of codes must have a logit");
    require(y_.size() > 0 && y_.size() <= logit_.size() && weight_.size() == y_.size(),
            "y and weight must have an entry for each training row");
    require(are_all_between(y_, 0, 1) && are_all_between(weight_, 0, 1e30),
            "y must be between 0 and 1, and weight between 0 and 1e30");
    return {codes_.data(), y_.data(), weight_.data(), logit_.mutable_data(), logit_.size(), y_.size(), codes_.shape(1)};
  }

  Codes codes_;
  Dense<float> y_, weight_;
  Logits logit_;
  Booster booster_;
};

}  // namespace

void bind_boosting(py::module_ module) {
  using py::arg;
  py::class_<BoundBooster>(module, "Booster")
      .def(py::init<BoundBooster::Codes, Dense<float>, Dense<float>, BoundBooster::Logits>(), arg("codes"), arg("y"),
           arg("weight"), arg("logit").noconvert())
      .def("add_trees", &BoundBooster::add_trees, arg("columns"), arg("first_rows"), py::kw_only(), arg("n_split_rows"),
           arg("ridge"), arg("max_step"), arg("rate"), arg("n_threads"));
}

}  // namespace steelyard
