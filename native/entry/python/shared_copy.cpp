#include "host/libraries/shared_copy.h"

#include <nanobind/stl/unique_ptr.h>

#include "entry/python/bindings.h"

namespace oversub::python {

void bind_shared_copy(nb::module_ module) {
  using host::SharedCopy;
  nb::class_<SharedCopy>(module, "SharedCopy")
      .def_static("create", &SharedCopy::create, nb::call_guard<nb::gil_scoped_release>())
      .def_static("are_too_many", &SharedCopy::are_too_many)
      .def_prop_ro("path", &SharedCopy::path);
}

}  // namespace oversub::python
