#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "driver/capabilities.h"
#include "entry/python/bindings.h"
#include "gpu/tiers/gpu.h"
#include "intercept/hook.h"

namespace oversub::python {
namespace {

HostLocations try_gpu() {
  const OwnCalls own;
  const Gpu gpu;
  gpu.require_host_tier();
  return gpu.host_locations();
}

}  // namespace

// Each is for the current context. A problem is "" if there is none.
void bind_doctor(nanobind::module_ module) {
  module.def("hook_problem", &hook::problem);
  nanobind::class_<HostLocations>(module, "HostLocations")
      .def_prop_ro("empty", &HostLocations::empty)
      .def_prop_ro("problem", &HostLocations::problem)
      .def_prop_ro("cure", &HostLocations::cure)
      .def_prop_ro("unreachable_nodes", &HostLocations::unreachable_nodes)
      .def_prop_ro("room", &HostLocations::room);
  module.def("uses_parameter_info", &uses_parameter_info);
  module.def("try_gpu", &try_gpu);
}

}  // namespace oversub::python
