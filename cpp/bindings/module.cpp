// The extension: one submodule per topic, each bound in the file of its name.
#include <pybind11/pybind11.h>

#include "core/parallel.hpp"

namespace steelyard {

void bind_runtime(pybind11::module_ module);
void bind_weights(pybind11::module_ module);
void bind_histograms(pybind11::module_ module);
void bind_least_squares(pybind11::module_ module);
void bind_closure(pybind11::module_ module);
void bind_boosting(pybind11::module_ module);
void bind_model(pybind11::module_ module);
void bind_products(pybind11::module_ module);
void bind_row_hashes(pybind11::module_ module);
void bind_training(pybind11::module_ module);

}  // namespace steelyard

PYBIND11_MODULE(_core, module) {
  using namespace steelyard;
  register_fork_handlers();
  bind_runtime(module.def_submodule("runtime"));
  bind_weights(module.def_submodule("weights"));
  bind_histograms(module.def_submodule("histograms"));
  bind_least_squares(module.def_submodule("least_squares"));
  bind_closure(module.def_submodule("closure"));
  bind_boosting(module.def_submodule("boosting"));
  bind_model(module.def_submodule("model"));
  bind_products(module.def_submodule("products"));
  bind_row_hashes(module.def_submodule("row_hashes"));
  bind_training(module.def_submodule("training"));
}
