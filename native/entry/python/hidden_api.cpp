#include "entry/python/hidden_api.h"

#include <structmember.h>

#include <algorithm>
#include <span>

namespace oversub::python {
namespace {

namespace nb = nanobind;

// Unlike any other size or offset in a type.
constexpr Py_ssize_t kSampleVectorcallOffset = 1000;

PyObject* sample_method(PyObject*, PyObject*) { Py_RETURN_NONE; }
PyObject* sample_call(PyObject*, PyObject*, PyObject*) { Py_RETURN_NONE; }
PyMethodDef g_sample_definition = {"sample", sample_method, METH_NOARGS, nullptr};

nb::object made(PyObject* object) {
  if (!object) throw nb::python_error();
  return nb::steal(object);
}

nb::object sample_type() {
  static PyMemberDef members[] = {
      {"__vectorcalloffset__", T_PYSSIZET, kSampleVectorcallOffset, READONLY}, {}};
  PyType_Slot slots[] = {
      {Py_tp_call, reinterpret_cast<void*>(sample_call)}, {Py_tp_members, members}, {}};
  PyType_Spec spec = {"oversub._native.Sample", 2 * kSampleVectorcallOffset, 0,
                      Py_TPFLAGS_DEFAULT | Py_TPFLAGS_DISALLOW_INSTANTIATION, slots};
  return made(PyType_FromSpec(&spec));
}

// Also searches as many words as the sample has `items` after its fixed part.
template <class Value>
Field<Value> find_field(const char* name, nb::handle sample, Value value, std::size_t items = 0) {
  static_assert(sizeof(Value) == sizeof(void*));
  const auto size = nb::cast<std::size_t>(sample.type().attr("__basicsize__"));
  const std::span words(reinterpret_cast<Value*>(sample.ptr()), size / sizeof(Value) + items);
  if (std::ranges::count(words, value) != 1) throw_unsupported(name);
  return {(std::ranges::find(words, value) - words.begin()) * std::ptrdiff_t{sizeof(Value)}};
}

}  // namespace

void throw_unsupported(const char* name) {
  PyErr_Format(PyExc_ImportError, "oversub does not support this Python: it cannot find %s", name);
  throw nb::python_error();
}

Field<PyMethodDef*> function_definition() {
  static const auto field = find_field("m_ml", made(PyCFunction_New(&g_sample_definition, nullptr)),
                                       &g_sample_definition);
  return field;
}

Field<vectorcallfunc> function_vectorcall() {
  static const Py_ssize_t offset =
      find_field("tp_vectorcall_offset", sample_type(), kSampleVectorcallOffset)
          .of(&PyCFunction_Type);
  if (offset <= 0) throw_unsupported("a function's vectorcall");
  return {offset};
}

Field<PyMethodDef*> method_definition() {
  static const auto field =
      find_field("d_method", made(PyDescr_NewMethod(&PyBaseObject_Type, &g_sample_definition)),
                 &g_sample_definition);
  return field;
}

Field<void*> wrapped_slot() {
  static const auto field = find_field("d_wrapped", nb::getattr(sample_type(), "__call__"),
                                       reinterpret_cast<void*>(sample_call));
  return field;
}

Field<PyObject*> first_tuple_item() {
  static const auto field = find_field("ob_item", nb::make_tuple(nb::none()), Py_None, 1);
  return field;
}

Field<unsigned long> type_flags() {
  static const auto field = [](const nb::object& type) {
    return find_field("tp_flags", type,
                      PyType_GetFlags(reinterpret_cast<PyTypeObject*>(type.ptr())));
  }(sample_type());
  return field;
}

Field<ternaryfunc> type_call() {
  static const auto field = find_field("tp_call", sample_type(), &sample_call);
  return field;
}

}  // namespace oversub::python
