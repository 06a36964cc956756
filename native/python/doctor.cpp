#include <nanobind/stl/string.h>

#include "hook/hook.h"
#include "python/bindings.h"
#include "tiers/gpu.h"

namespace oversub::python {
namespace {

std::string paging_problem() try {
  const OwnCalls own;
  const Gpu gpu;
  return "";
} catch (const std::runtime_error& error) {
  return error.what();
}

}  // namespace

// Each is for the current context, and gives "" if there is no problem.
void bind_doctor(nanobind::module_ module) {
  module.def("hook_problem", &hook::problem);
  module.def("paging_problem", &paging_problem);
}

}  // namespace oversub::python
