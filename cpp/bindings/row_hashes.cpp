#include "core/row_hashes.hpp"

#include "bindings/arrays.hpp"

namespace steelyard {
namespace {

py::array_t<std::uint64_t> hash_table_rows(py::handle rows, int n_threads) {
  const Columns table = borrow_columns(rows);
  py::array_t<std::uint64_t> hashes(table.n_rows);
  std::uint64_t* const data = hashes.mutable_data();
  {
    const py::gil_scoped_release released;
    hash_rows(table, data, n_threads);
  }
  return hashes;
}

py::array_t<bool> find_array_hashes(Dense<std::uint64_t> hashes, Dense<std::int32_t> sorted_hashes, int n_threads) {
  py::array_t<bool> is_member(hashes.size());
  bool* const data = is_member.mutable_data();
  const std::span queries(hashes.data(), hashes.size());
  const std::span members(sorted_hashes.data(), sorted_hashes.size());
  {
    const py::gil_scoped_release released;
    find_hashes(queries, members, data, n_threads);
  }
  return is_member;
}

}  // namespace

void bind_row_hashes(py::module_ module) {
  module.def("hash_rows", hash_table_rows);
  module.def("find_hashes", find_array_hashes);
}

}  // namespace steelyard
