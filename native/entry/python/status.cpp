#include "observe/status/status.h"

#include "entry/python/bindings.h"

namespace oversub::python {

void bind_status(nanobind::module_ module) {
  module.def("start", [](const nanobind::bytes& folder) { status::start(folder.c_str()); });
}

}  // namespace oversub::python
