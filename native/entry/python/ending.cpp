#include "host/watchdog/ending.h"

#include <nanobind/stl/string.h>

#include "entry/python/bindings.h"

namespace oversub::python {

void bind_ending(nb::module_ module) {
  module.attr("OUT_OF_MEMORY") = host::kExitOutOfMemory;
  module.def("was_asked", &host::was_asked_to_end);
  module.def("ask", [](const std::string& problem) { host::ask_program_to_end(problem); });
  module.def("just_ended_descendant", &host::just_ended_descendant);
}

}  // namespace oversub::python
