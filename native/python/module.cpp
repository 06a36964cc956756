#include <nanobind/stl/string.h>

#include "common/bytes.h"
#include "common/notice.h"
#include "python/bindings.h"

NB_MODULE(_native, module) {
  module.def("set_quiet", &oversub::set_quiet);
  module.def("notice", [](const std::string& text) { oversub::notice(text); });
  module.def("format_bytes", &oversub::format_bytes);
  oversub::python::bind_host(module.def_submodule("host"));
  oversub::python::bind_gpu(module.def_submodule("gpu"));
  oversub::python::bind_gates(module.def_submodule("gates"));
}
