// For what runs with each array: on the stable ABI, nanobind's casts would show.
#pragma once

#include <nanobind/nanobind.h>

#include <cstdint>

namespace oversub::python {

inline std::uint64_t integer_of(PyObject* number) {
  const std::uint64_t value = PyLong_AsUnsignedLongLongMask(number);
  if (value == UINT64_MAX && PyErr_Occurred()) nanobind::raise_python_error();
  return value;
}

inline std::uint64_t integer_attribute(PyObject* object, PyObject* name) {
  PyObject* number = PyObject_GetAttr(object, name);
  if (!number) nanobind::raise_python_error();
  const std::uint64_t value = PyLong_AsUnsignedLongLongMask(number);
  Py_DECREF(number);
  if (value == UINT64_MAX && PyErr_Occurred()) nanobind::raise_python_error();
  return value;
}

}  // namespace oversub::python
