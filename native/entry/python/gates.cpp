// A gate takes the place of one of CuPy's functions or methods, and sends each call either to that
// or to a handler, at a cost of nanoseconds while the data fits.

#include <nanobind/nanobind.h>
#include <structmember.h>

#include <array>
#include <cstddef>
#include <utility>

#include "base/fast_thread_local.h"
#include "entry/python/bindings.h"
#include "entry/python/hidden_api.h"
#include "entry/python/repeated_calls.h"

namespace oversub::python {
namespace {

const auto new_method = api_function<PyObject*(PyObject*, PyObject*)>("PyMethod_New");

struct Gate {
  PyObject ob_base;
  vectorcallfunc vectorcall;
  PyObject* original;
  PyObject* handler;
  PyObject* dict;
  bool pure;
  bool rereads;  // It reads its operands many times, so they must fit on the GPU.
};

// A handler's own calls work on tiles, whose ranges only a handler declares.
OVERSUB_FAST_THREAD_LOCAL bool t_is_in_handler = false;

template <class Plain, class Handler>
PyObject* pass_gate(const Gate& gate, Plain plain, Handler handler) {
  const Overflow least = gate.rereads || t_is_in_handler ? Overflow::kDevice : Overflow::kMemory;
  if (overflow() < least) {
    const OverflowGuardScope scope(refusal_policy(gate.pure));
    PyObject* result = plain();
    if (result || !clear_if_repeatable(scope)) return result;
  }
  const OverflowGuardScope scope(OverflowGuard::allow);
  const bool outer = std::exchange(t_is_in_handler, true);
  PyObject* result = handler();
  t_is_in_handler = outer;
  return result;
}

PyObject* call_gate(PyObject* self, PyObject* const* values, std::size_t count, PyObject* names) {
  const Gate& gate = *reinterpret_cast<Gate*>(self);
  return pass_gate(
      gate, [&] { return PyObject_Vectorcall(gate.original, values, count, names); },
      [&] { return PyObject_Vectorcall(gate.handler, values, count, names); });
}

PyObject* bind_gate(PyObject* self, PyObject* instance, PyObject*) {
  return instance && instance != Py_None ? new_method(self, instance) : Py_NewRef(self);
}

// Pickled by name, as the function that it replaces would be.
PyObject* reduce_gate(PyObject* self, PyObject*) {
  return PyObject_GetAttrString(self, "__qualname__");
}

void free_gate(PyObject* self) {
  const Gate& gate = *reinterpret_cast<Gate*>(self);
  PyTypeObject* type = Py_TYPE(self);
  for (PyObject* member : {gate.original, gate.handler, gate.dict}) Py_XDECREF(member);
  PyObject_Free(self);
  Py_DECREF(type);
}

PyTypeObject* make_gate_type() {
  if (!new_method) throw_unsupported("PyMethod_New");
  static PyMemberDef members[] = {
      {"__vectorcalloffset__", T_PYSSIZET, offsetof(Gate, vectorcall), READONLY},
      {"__dictoffset__", T_PYSSIZET, offsetof(Gate, dict), READONLY},
      {}};
  static PyGetSetDef properties[] = {{"__dict__", PyObject_GenericGetDict, PyObject_GenericSetDict},
                                     {}};
  static PyMethodDef methods[] = {{"__reduce__", reduce_gate, METH_NOARGS}, {}};
  PyType_Slot slots[] = {{Py_tp_call, reinterpret_cast<void*>(PyVectorcall_Call)},
                         {Py_tp_descr_get, reinterpret_cast<void*>(bind_gate)},
                         {Py_tp_dealloc, reinterpret_cast<void*>(free_gate)},
                         {Py_tp_members, members},
                         {Py_tp_getset, properties},
                         {Py_tp_methods, methods},
                         {}};
  PyType_Spec spec = {"oversub._native.gates.Gate", sizeof(Gate), 0,
                      Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_VECTORCALL | Py_TPFLAGS_IMMUTABLETYPE |
                          Py_TPFLAGS_METHOD_DESCRIPTOR | Py_TPFLAGS_DISALLOW_INSTANTIATION,
                      slots};
  PyObject* type = PyType_FromSpec(&spec);
  if (!type) throw nb::python_error();
  return reinterpret_cast<PyTypeObject*>(type);
}

nb::object make_gate(nb::callable original, nb::callable handler, bool pure, bool rereads) {
  static PyTypeObject* const type = make_gate_type();
  nb::object object = nb::steal(PyType_GenericAlloc(type, 0));
  if (!object.is_valid()) throw nb::python_error();
  Gate& gate = *reinterpret_cast<Gate*>(object.ptr());
  gate.vectorcall = call_gate;
  gate.original = original.release().ptr();
  gate.handler = handler.release().ptr();
  gate.pure = pure;
  gate.rereads = rereads;
  return object;
}

// setattr for classes written in C or Cython too. Python updates their slots as for any class.
void set_attribute(nb::handle owner, nb::str name, nb::handle value) {
  unsigned long unused = 0;
  unsigned long& flags = owner.is_type() ? type_flags().of(owner.ptr()) : unused;
  const unsigned long immutable = flags & Py_TPFLAGS_IMMUTABLETYPE;
  flags &= ~immutable;
  const int status = PyObject_SetAttr(owner.ptr(), name.ptr(), value.ptr());
  flags |= immutable;
  if (status < 0) throw nb::python_error();
}

// Python reaches a class's `__call__` gate by way of two argument tuples and a lookup, which shows
// in a loop of tiny operations. This enters the same gate straight from the class's slot.
class CallSlots {
 public:
  static void install(nb::type_object owner, nb::handle gate) {
    static constexpr std::array<ternaryfunc, kCapacity> entries = {&entry<0>, &entry<1>, &entry<2>};
    ternaryfunc& call = type_call().of(owner.ptr());
    const ternaryfunc original = call;
    const bool written_in_c = Py_IS_TYPE(owner.attr("__call__").ptr(), &PyWrapperDescr_Type);
    set_attribute(owner, nb::str("__call__"), gate);
    if (!written_in_c || count_ == kCapacity) return;
    slots_[count_] = {original, reinterpret_cast<Gate*>(gate.inc_ref().ptr())};
    call = entries[count_++];
  }

 private:
  static constexpr std::size_t kCapacity = 3;

  template <std::size_t kIndex>
  static PyObject* entry(PyObject* self, PyObject* args, PyObject* kwargs) {
    const auto& slot = slots_[kIndex];
    return pass_gate(
        *slot.second, [&] { return slot.first(self, args, kwargs); },
        [&] {
          const nb::object bound = nb::steal(new_method(slot.second->handler, self));
          return bound.is_valid() ? PyObject_Call(bound.ptr(), args, kwargs) : nullptr;
        });
  }

  static inline std::array<std::pair<ternaryfunc, const Gate*>, kCapacity> slots_;
  static inline std::size_t count_ = 0;
};

}  // namespace

void bind_gates(nb::module_ gates) {
  gates.def("gate", &make_gate, nb::arg(), nb::arg(), nb::arg(), nb::arg("rereads") = false);
  gates.def("set_attribute", &set_attribute);
  gates.def("set_call_gate", &CallSlots::install);
}

}  // namespace oversub::python
