#include <nanobind/stl/string.h>

#include <utility>

#include "base/bytes.h"
#include "base/notice.h"
#include "entry/python/bindings.h"

#define PyInit__native define_with_nanobind
NB_MODULE(_native, module) {
  // Python need not free what is alive at exit. NB_DOMAIN keeps this from other libraries.
  nanobind::set_leak_warnings(false);
  module.def("set_quiet", &oversub::set_quiet);
  module.def("notice", [](const std::string& text) { oversub::notice(text); });
  module.def("format_bytes", &oversub::format_bytes);
  oversub::python::bind_threads(module);
  oversub::python::bind_host(module.def_submodule("host"));
  oversub::python::bind_ending(module.def_submodule("ending"));
  oversub::python::bind_shared_copy(module);
  oversub::python::bind_gpu(module.def_submodule("gpu"));
  oversub::python::bind_gates(module.def_submodule("gates"));
  oversub::python::bind_interception(module.def_submodule("interception"));
  oversub::python::bind_launch_group(module.def_submodule("launch_group"));
  oversub::python::bind_attribution(module.def_submodule("attribution"));
  oversub::python::bind_trace(module.def_submodule("trace"));
  oversub::python::bind_status(module.def_submodule("status"));
  oversub::python::bind_doctor(module.def_submodule("doctor"));
  oversub::python::bind_notebook(module.def_submodule("notebook"));
}
#undef PyInit__native

namespace {

int (*g_execute)(PyObject*) = nullptr;

// nanobind serves one interpreter, and would drop the first's types before our code could refuse.
int execute_in_main_interpreter(PyObject* module) {
  if (PyInterpreterState_GetID(PyInterpreterState_Get()) == 0) return g_execute(module);
  PyErr_SetString(PyExc_ImportError,
                  "oversub serves the whole process: use it in the main interpreter");
  return -1;
}

}  // namespace

PyMODINIT_FUNC PyInit__native() {
  PyObject* definition = define_with_nanobind();
  // Older releases of nanobind return the module itself, which Python initialises once.
  if (!definition || PyModule_Check(definition) || g_execute) return definition;
  for (auto* slot = reinterpret_cast<PyModuleDef*>(definition)->m_slots; slot->slot; ++slot) {
    if (slot->slot != Py_mod_exec) continue;
    void* const guard = reinterpret_cast<void*>(execute_in_main_interpreter);
    g_execute = reinterpret_cast<decltype(g_execute)>(std::exchange(slot->value, guard));
  }
  return definition;
}
