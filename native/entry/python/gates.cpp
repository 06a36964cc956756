// Stands at the frameworks' entry points, at a cost of nanoseconds while the data fits.
//
// The operation that first takes the data past the budgets allocates and launches in one call. So
// during a call, the hook is asked to refuse such an allocation. The call fails before it has done
// anything, and is made again with tiling on.

#include <nanobind/nanobind.h>
#include <structmember.h>

#include <array>
#include <cstddef>
#include <span>
#include <stdexcept>
#include <utility>

#include "base/fast_thread_local.h"
#include "entry/python/bindings.h"
#include "entry/python/hidden_api.h"
#include "entry/python/torch_arguments.h"
#include "gpu/overflow_guard.h"

namespace oversub::python {
namespace {

// Sets this thread's policy for the length of a call.
class OverflowGuardScope {
 public:
  explicit OverflowGuardScope(OverflowGuard::Policy policy)
      : current_(overflow_guard()), outer_(std::exchange(current_, OverflowGuard{policy})) {}

  ~OverflowGuardScope() {
    outer_.launched |= current_.launched;
    current_ = outer_;
  }

  bool repeatable() const { return current_.refused && current_.refuses(); }

 private:
  OverflowGuard& current_;
  OverflowGuard outer_;
};

// Returns what `plain` does, unless the call is `diverted` or would take the data past memory.
template <class Plain, class Tiled>
PyObject* call_or_divert(bool diverted, bool pure, Plain plain, Tiled tiled) {
  if (!diverted) {
    const OverflowGuardScope scope(pure ? OverflowGuard::refuse
                                        : OverflowGuard::refuse_until_launch);
    PyObject* result = plain();
    if (result || !scope.repeatable() || !PyErr_ExceptionMatches(PyExc_Exception)) return result;
    PyErr_Clear();
  }
  const OverflowGuardScope scope(OverflowGuard::allow);
  return tiled();
}

// Watched functions: PyTorch's compilers know its functions by identity and by hash, so these are
// changed in place. Tiling is switched on in two stages, after which they are only passed through.

PyObject* switch_on = nullptr;
Overflow switched_for = Overflow::kNone;

// False if Python has raised an error.
bool switch_for(Overflow stage) {
  // A tensor subclass or a mode may call back in while the switch is being thrown.
  static thread_local bool switching = false;
  if (std::exchange(switching, true)) return true;
  PyObject* everything = stage == Overflow::kMemory ? Py_True : Py_False;
  const nb::object done = nb::steal(PyObject_CallFunctionObjArgs(switch_on, everything, nullptr));
  switching = false;
  if (done.is_valid()) switched_for = std::max(switched_for, stage);
  return done.is_valid();
}

template <class Call>
PyObject* call_watched(bool pure, Call call) {
  if (switched_for == Overflow::kMemory || !switch_on) return call();
  const Overflow now = overflow();
  if (now == Overflow::kDevice && now > switched_for && !switch_for(now)) return nullptr;
  return call_or_divert(now == Overflow::kMemory, pure, call,
                        [&] { return switch_for(Overflow::kMemory) ? call() : nullptr; });
}

Field<PyObject*> g_first_tuple_item;
const auto call_builtin =
    reinterpret_cast<ternaryfunc>(PyType_GetSlot(&PyCFunction_Type, Py_tp_call));

// When a call can be made again after it has launched something.
enum class Pure { kNever, kAlways, kWithoutOut, kWithoutDropout };

template <Pure kPure>
bool is_pure(std::span<PyObject* const> args, PyObject* kwargs) {
  const auto keyword = [&](const char* name) {
    return kwargs ? PyDict_GetItemString(kwargs, name) : nullptr;
  };
  if (kPure == Pure::kWithoutOut) return !keyword("out") || keyword("out") == Py_None;
  if (kPure != Pure::kWithoutDropout) return kPure == Pure::kAlways;
  constexpr std::size_t kPosition = 4;  // In scaled_dot_product_attention.
  PyObject* chance = args.size() > kPosition ? args[kPosition] : keyword("dropout_p");
  return !chance ||
         ((PyFloat_CheckExact(chance) || PyLong_CheckExact(chance)) && PyObject_Not(chance));
}

// A function that takes a tuple and a dict has no vectorcall entry of its own; this becomes it.
template <Pure kPure>
PyObject* watched_function(PyObject* function, PyObject* const* values, std::size_t flagged_count,
                           PyObject* names) {
  const Py_ssize_t count = flagged_count & ~PY_VECTORCALL_ARGUMENTS_OFFSET;
  const nb::object args = nb::steal(PyTuple_New(count));
  if (!args.is_valid()) return nullptr;
  PyObject** items = &g_first_tuple_item.of(args.ptr());
  for (Py_ssize_t i = 0; i < count; ++i) items[i] = Py_NewRef(values[i]);
  nb::object kwargs;
  if (names && Py_SIZE(names) > 0) {
    kwargs = nb::steal(PyDict_New());
    if (!kwargs.is_valid()) return nullptr;
    PyObject* const* keys = &g_first_tuple_item.of(names);
    for (Py_ssize_t i = 0; i < Py_SIZE(names); ++i) {
      if (PyDict_SetItem(kwargs.ptr(), keys[i], values[count + i]) < 0) return nullptr;
    }
  }
  const bool pure = is_pure<kPure>(std::span(values, count), kwargs.ptr());
  return call_watched(pure, [&] { return call_builtin(function, args.ptr(), kwargs.ptr()); });
}

// A method's C function is not told which method it is, so each one gets an entry of its own.
template <std::size_t kCapacity, class... Arguments>
class WatchedMethods {
 public:
  using Function = PyObject* (*)(Arguments...);

  static Function wrap(Function original, bool pure) {
    static constexpr auto entries = []<std::size_t... kIndex>(std::index_sequence<kIndex...>) {
      return std::array<Function, kCapacity>{&entry<kIndex>...};
    }(std::make_index_sequence<kCapacity>());
    for (std::size_t i = 0; i < count_; ++i) {
      if (entries[i] == original) return original;
    }
    if (count_ == kCapacity) throw std::length_error("too many methods to watch");
    methods_[count_] = {original, pure};
    return entries[count_++];
  }

 private:
  template <std::size_t kIndex>
  static PyObject* entry(Arguments... arguments) {
    return call(arguments..., kIndex);
  }

  [[gnu::noinline]] static PyObject* call(Arguments... arguments, std::size_t index) {
    const auto [original, pure] = methods_[index];
    return call_watched(pure, [&, function = original] { return function(arguments...); });
  }

  static inline std::array<std::pair<Function, bool>, kCapacity> methods_;
  static inline std::size_t count_ = 0;
};

using BinaryMethods = WatchedMethods<512, PyObject*, PyObject*>;
using KeywordMethods = WatchedMethods<1024, PyObject*, PyObject*, PyObject*>;

template <class To, class From>
To function_cast(From function) {
  return reinterpret_cast<To>(reinterpret_cast<void (*)()>(function));
}

void watch(nb::handle callable, Pure when) {
  static constexpr std::array kEntries = {
      watched_function<Pure::kNever>, watched_function<Pure::kAlways>,
      watched_function<Pure::kWithoutOut>, watched_function<Pure::kWithoutDropout>};
  const bool pure = when != Pure::kNever;  // Methods take neither argument.
  PyObject* object = callable.ptr();
  if (PyCFunction_Check(object)) {
    if (PyCFunction_GetFlags(object) & METH_VARARGS) {
      g_first_tuple_item = first_tuple_item();
      function_vectorcall().of(object) = kEntries.at(static_cast<int>(when));
    }
  } else if (Py_IS_TYPE(object, &PyMethodDescr_Type)) {
    PyMethodDef& method = *method_definition().of(object);
    if (method.ml_flags == (METH_VARARGS | METH_KEYWORDS)) {
      const auto original = function_cast<KeywordMethods::Function>(method.ml_meth);
      method.ml_meth = function_cast<PyCFunction>(KeywordMethods::wrap(original, pure));
    } else if (!(method.ml_flags & (METH_FASTCALL | METH_KEYWORDS))) {
      method.ml_meth = BinaryMethods::wrap(method.ml_meth, pure);
    }
  } else if (Py_IS_TYPE(object, &PyWrapperDescr_Type) &&
             callable.attr("__name__").equal(nb::str("__getitem__"))) {
    void*& slot = wrapped_slot().of(object);
    const auto original = reinterpret_cast<BinaryMethods::Function>(slot);
    slot = reinterpret_cast<void*>(BinaryMethods::wrap(original, pure));
  } else {
    throw nb::type_error("only functions and methods written in C can be watched");
  }
}

// Gates: a gate takes the place of one of CuPy's functions or methods, and sends each call either
// to that or to a handler.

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
  return call_or_divert(overflow() >= least, gate.pure, plain, [&] {
    const bool outer = std::exchange(t_is_in_handler, true);
    PyObject* result = handler();
    t_is_in_handler = outer;
    return result;
  });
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
  gates.def("watch", [](nb::handle callable, int when) { watch(callable, Pure(when)); });
  gates.def("pass_all_tensors_to_python", &pass_all_tensors_to_python);
  gates.def("set_switch", [](nb::callable callback) {
    switch_on = callback.release().ptr();
    switched_for = Overflow::kNone;
  });
}

}  // namespace oversub::python
