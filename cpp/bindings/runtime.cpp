#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include "core/isa.hpp"
#include "core/parallel.hpp"

namespace steelyard {

void bind_runtime(pybind11::module_ module) {
#if defined(__clang__)
  module.attr("compiler") = "Clang " __clang_version__;
#elif defined(__GNUC__)
  module.attr("compiler") = "GCC " __VERSION__;
#else
  module.attr("compiler") = "MSVC " + std::to_string(_MSC_VER);
#endif
  module.attr("openmp_version") = openmp_version;
  module.def("get_max_threads", get_max_threads);
  module.def("list_supported_isas", list_supported_isas);
  module.def("get_active_isa", get_active_isa_name);
  module.def("use_isa", use_isa, pybind11::arg("name"));
}

}  // namespace steelyard
