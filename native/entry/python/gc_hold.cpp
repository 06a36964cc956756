// By the thresholds, which unlike gc.disable() only two functions can show or change.
#include "entry/python/gc_hold.h"

#include <climits>

#include "entry/python/builtin_hook.h"

namespace oversub::python::gc_hold {
namespace {

namespace nb = nanobind;

BuiltinHook g_get_threshold, g_set_threshold;
PyObject* g_never = nullptr;
// The program's thresholds, during a hold.
PyObject* g_saved = nullptr;

void set(PyObject* thresholds) { Py_XDECREF(g_set_threshold.call_original(thresholds)); }

PyObject* get_threshold(PyObject*, PyObject*) {
  return g_saved ? Py_NewRef(g_saved) : g_get_threshold.call_original();
}

PyObject* set_threshold(PyObject*, PyObject* thresholds) {
  if (!g_saved) return g_set_threshold.call_original(thresholds);
  end();
  PyObject* result = g_set_threshold.call_original(thresholds);
  const nb::error_scope its_own_error;
  begin();
  return result;
}

}  // namespace

void prepare(nb::handle gc) {
  if (g_never) return;
  g_get_threshold.install(gc.attr("get_threshold"), get_threshold);
  g_set_threshold.install(gc.attr("set_threshold"), set_threshold);
  g_never = nb::make_tuple(INT_MAX, INT_MAX, INT_MAX).release().ptr();
}

void begin() {
  if (g_saved) return;
  const bool was_enabled = PyGC_Disable();  // Reading them allocates.
  g_saved = g_get_threshold.call_original();
  g_saved ? set(g_never) : PyErr_Clear();
  if (was_enabled) PyGC_Enable();
}

void end() {
  if (g_saved) set(g_saved);
  Py_CLEAR(g_saved);
}

}  // namespace oversub::python::gc_hold
