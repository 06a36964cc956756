// CuPy's allocator for small arrays, in C, because a Python frame would show in tiny operations.

#include "base/exemption.h"
#include "entry/python/bindings.h"
#include "entry/python/hidden_api.h"
#include "entry/python/integers.h"
#include "intercept/operands/pointer_tables.h"

namespace oversub::python {
namespace {

// Arrays that share a slab must not be taken for one pointer table.
void report_block(PyObject* memory, Bytes size) {
  static PyObject* const name = PyUnicode_InternFromString("ptr");
  const CUdeviceptr address = integer_attribute(memory, name);
  const Exemption exemption;
  PointerTables::instance().hand_out({address, size});
}

Field<PyObject*> g_first_state_item;

PyObject* call_with(PyObject* function, PyObject* argument) {
  PyObject* arguments[] = {nullptr, argument};  // A bound method puts its object in the first.
  return PyObject_Vectorcall(function, arguments + 1, 1 | PY_VECTORCALL_ARGUMENTS_OFFSET, nullptr);
}

// `state` is (the size from which an array is large, the small pool's malloc, the full allocator).
PyObject* allocate(PyObject* state, PyObject* size) {
  PyObject* const* items = &g_first_state_item.of(state);
  const std::size_t bytes = PyLong_AsSize_t(size);
  if (bytes < PyLong_AsSize_t(items[0])) {
    PyObject* memory = call_with(items[1], size);
    if (memory) report_block(memory, bytes);
    if (memory || !PyErr_ExceptionMatches(PyExc_Exception)) return memory;
  }
  PyErr_Clear();
  return call_with(items[2], size);
}

}  // namespace

void bind_small_arrays(nb::module_ gpu) {
  gpu.def("small_first", [](std::size_t large, nb::callable small_malloc, nb::callable malloc) {
    static PyMethodDef definition = {"malloc", allocate, METH_O, nullptr};
    g_first_state_item = first_tuple_item();
    return nb::steal(
        PyCFunction_New(&definition, nb::make_tuple(large, small_malloc, malloc).ptr()));
  });
}

}  // namespace oversub::python
