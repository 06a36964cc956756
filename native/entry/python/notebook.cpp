#include <nanobind/stl/vector.h>

#include "entry/python/bindings.h"
#include "host/malloc/refusal.h"
#include "host/watchdog/cells.h"

namespace oversub::python {

void bind_notebook(nb::module_ module) {
  module.def("run_cells_here", &host::run_cells_here);
  module.def("set_in_cell", &host::set_in_cell);
  module.def("set_kernel_threads",
             [](const std::vector<pid_t>& threads) { host::set_kernel_threads(threads); });
  module.def("cell_must_fail", &host::cell_must_fail);
  module.def("grant", &host::grant);
  module.def("take_failure", [] {
    return nb::steal(PyUnicode_DecodeFSDefault(host::take_cell_failure().c_str()));
  });
}

}  // namespace oversub::python
