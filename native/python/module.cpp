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
  oversub::python::bind_family(module.def_submodule("family"));
  oversub::python::bind_insight(module.def_submodule("insight"));
  oversub::python::bind_trace(module.def_submodule("trace"));
  oversub::python::bind_status(module.def_submodule("status"));
  oversub::python::bind_doctor(module.def_submodule("doctor"));
  oversub::python::bind_notebook(module.def_submodule("notebook"));
}
