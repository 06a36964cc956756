// CuPy's allocator for small arrays, in C, because a Python frame would show in tiny operations.

#include "base/exemption.h"
#include "entry/python/bindings.h"
#include "intercept/operands/pointer_tables.h"

namespace oversub::python {
namespace {

namespace nb = nanobind;

// Arrays that share a slab must not be taken for one pointer table.
void report_block(nb::handle memory, Bytes size) {
  static PyObject* const name = PyUnicode_InternFromString("ptr");
  const auto address = nb::cast<CUdeviceptr>(nb::getattr(memory, nb::handle(name)));
  const Exemption exemption;
  PointerTables::instance().hand_out({address, size});
}

// `state` is (the size from which an array is large, the small pool's malloc, the full allocator).
PyObject* allocate(PyObject* state, PyObject* size) {
  const std::size_t bytes = PyLong_AsSize_t(size);
  if (bytes < PyLong_AsSize_t(PyTuple_GET_ITEM(state, 0))) {
    PyObject* memory = PyObject_CallOneArg(PyTuple_GET_ITEM(state, 1), size);
    if (memory) report_block(memory, bytes);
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
