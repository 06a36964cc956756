// CuPy's allocator for small arrays, in C, because a Python frame would show in tiny operations.

#include "hook/pointer_tables.h"
#include "python/bindings.h"

namespace oversub::python {
namespace {

namespace nb = nanobind;

// `state` is (the size from which an array is large, the small pool's malloc, the full allocator).
PyObject* allocate(PyObject* state, PyObject* size) {
  const std::size_t bytes = PyLong_AsSize_t(size);
  if (bytes < PyLong_AsSize_t(PyTuple_GET_ITEM(state, 0)) && PointerTables::instance().empty()) {
    PyObject* memory = PyObject_CallOneArg(PyTuple_GET_ITEM(state, 1), size);
    if (memory || !PyErr_ExceptionMatches(PyExc_Exception)) return memory;
  }
  PyErr_Clear();
  return PyObject_CallOneArg(PyTuple_GET_ITEM(state, 2), size);
}

}  // namespace

void bind_small_arrays(nb::module_ gpu) {
  gpu.def("small_first", [](std::size_t large, nb::callable small_malloc, nb::callable malloc) {
    static PyMethodDef definition = {"malloc", allocate, METH_O, nullptr};
    return nb::steal(
        PyCFunction_New(&definition, nb::make_tuple(large, small_malloc, malloc).ptr()));
  });
}

}  // namespace oversub::python
