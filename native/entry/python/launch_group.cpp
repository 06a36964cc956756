#include "entry/runtime/launch_group.h"

#include <nanobind/stl/string.h>

#include "entry/python/bindings.h"

namespace oversub::python {

void bind_launch_group(nb::module_ module) {
  using launch_group::Tally;
  nb::class_<Tally>(module, "Tally")
      .def_ro("gpu_users", &Tally::gpu_users)
      .def_ro("spilled", &Tally::spilled)
      .def_ro("arrays_read", &Tally::arrays_read)
      .def_ro("arrays_written", &Tally::arrays_written)
      .def_ro("device_peak", &Tally::device_peak)
      .def_ro("device_limit", &Tally::device_limit)
      .def_ro("stalled_seconds", &Tally::stalled_seconds);
  module.def("join_or_found", &launch_group::join_or_found);
  module.def("is_head", &launch_group::is_head);
  module.def("head_is_alive", &launch_group::head_is_alive);
  module.def("report", &launch_group::report, nb::call_guard<nb::gil_scoped_release>());
  module.def("tally", &launch_group::tally);
}

}  // namespace oversub::python
