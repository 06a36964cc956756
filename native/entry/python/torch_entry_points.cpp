// Watches PyTorch's functions and methods, at a cost of nanoseconds while the data fits.
//
// PyTorch's compilers know its functions by identity and by hash, so these are changed in place.

#include <nanobind/nanobind.h>

#include <algorithm>
#include <array>
#include <cstddef>
#include <span>
#include <stdexcept>
#include <utility>

#include "entry/python/bindings.h"
#include "entry/python/hidden_api.h"
#include "entry/python/repeated_calls.h"
#include "entry/python/torch_arguments.h"
#include "entry/python/torch_interception.h"
#include "gpu/pagers.h"

namespace oversub::python {
namespace {

// When a call can be made again after it has launched something.
enum class Pure { kNever, kWithoutOut, kWithoutDropout, kUnknown };

// What Python is asked. See interception.pyi.
PyObject* g_purity_of = nullptr;
PyObject* g_may_exceed_memory = nullptr;
PyObject* g_refusal = nullptr;
int g_most_copies = 0;
// Of all threads, since autograd's inherit them. Changed with the GIL.
int g_saved_tensor_hooks = 0;

// False if Python has raised an error. Asking about all functions at once would slow the start.
bool find_purity(PyObject* callable, Pure& when) {
  const nb::object found = nb::steal(PyObject_CallFunctionObjArgs(g_purity_of, callable, nullptr));
  if (found.is_valid()) {
    when = Pure(PyLong_AsLong(found.ptr()));
  } else if (PyErr_ExceptionMatches(PyExc_Exception)) {
    PyErr_Clear();  // Python may be shutting down.
  }
  return !PyErr_Occurred();
}

// Replaces a call's outcome with the framework's error, if one of its launches was too large.
PyObject* unless_oversized(const OverflowGuardScope& scope, PyObject* callable, PyObject* result) {
  if (scope.oversized() == 0) [[likely]]
    return result;
  if (!result && !PyErr_ExceptionMatches(PyExc_Exception)) return nullptr;
  Py_XDECREF(result);
  PyErr_Clear();
  const unsigned long long need = scope.oversized();
  const nb::object error = nb::steal(PyObject_CallFunction(g_refusal, "OK", callable, need));
  if (error.is_valid()) PyErr_SetObject(error.type().ptr(), error.ptr());
  return nullptr;
}

struct WatchedCall {
  PyObject* callable;
  std::array<PyObject*, 3> arguments;  // As its C function gets them, up to the first null.
  bool pure;
  bool is_quadratic = false;  // It may allocate far more than any of its operands.
};

template <class Run>
[[gnu::always_inline]] inline PyObject* call_watched(WatchedCall call, Run run) {
  // A hook runs before the kernel allocates. Checkpointing would pair its tensors wrongly if it ran
  // twice.
  const bool may_repeat = g_saved_tensor_hooks == 0;
  call.pure &= may_repeat;
  const auto [now, needs_estimate] = [&] {
    if (call.pure || call.is_quadratic) return std::pair(overflow(), !call.pure);
    const KeepAlive alive;  // Once for both.
    return std::pair(overflow(), largest_exceeds_memory(g_most_copies));
  }();
  if (!interception::follow(now)) return nullptr;
  bool is_diverted = interception::is_needed(now);
  if (!is_diverted && needs_estimate) {
    // Half-way through it would be too late.
    const auto [first, second, third] = call.arguments;
    const nb::object answer = nb::steal(PyObject_CallFunctionObjArgs(
        g_may_exceed_memory, call.callable, first, second, third, nullptr));
    if (!answer.is_valid()) return nullptr;
    is_diverted = answer.ptr() == Py_True;
  }
  if (!is_diverted) {
    const OverflowGuardScope scope(may_repeat ? refusal_policy(call.pure) : OverflowGuard::allow,
                                   true);
    PyObject* result = run();
    if (result || scope.oversized() > 0 || !clear_if_repeatable(scope)) {
      return unless_oversized(scope, call.callable, result);
    }
  }
  const interception::Hold hold;
  const OverflowGuardScope scope(OverflowGuard::allow, true);
  return hold ? unless_oversized(scope, call.callable, run()) : nullptr;
}

// Takes a function and its arguments, for one whose launches do not pass the dispatcher.
PyObject* call_guarded(PyObject*, PyObject* const* values, Py_ssize_t count, PyObject* names) {
  if (count < 1) return PyErr_Format(PyExc_TypeError, "expected a function");
  const OverflowGuardScope scope(OverflowGuard::allow, true);
  PyObject* result = PyObject_Vectorcall(values[0], values + 1, count - 1, names);
  return unless_oversized(scope, values[0], result);
}

Field<PyObject*> g_first_tuple_item;
Field<vectorcallfunc> g_function_vectorcall;
const auto call_builtin =
    reinterpret_cast<ternaryfunc>(PyType_GetSlot(&PyCFunction_Type, Py_tp_call));

// A vectorcall's arguments.
struct VectorArguments {
  std::span<PyObject* const> positional, names;

  PyObject* value_of(std::size_t name) const { return positional.data()[positional.size() + name]; }

  // Null if it is not given.
  PyObject* keyword(const char* name) const {
    for (std::size_t i = 0; i < names.size(); ++i) {
      if (PyUnicode_CompareWithASCIIString(names[i], name) == 0) return value_of(i);
    }
    return nullptr;
  }
};

bool is_pure(Pure when, const VectorArguments& arguments) {
  if (when == Pure::kWithoutOut) {
    PyObject* out = arguments.keyword("out");
    return !out || out == Py_None;
  }
  if (when != Pure::kWithoutDropout) return false;
  constexpr std::size_t kPosition = 4;  // In scaled_dot_product_attention.
  PyObject* chance = arguments.positional.size() > kPosition ? arguments.positional[kPosition]
                                                             : arguments.keyword("dropout_p");
  return !chance ||
         ((PyFloat_CheckExact(chance) || PyLong_CheckExact(chance)) && PyObject_Not(chance));
}

// A function that takes a tuple and a dict has no vectorcall entry of its own; this becomes it.
template <Pure kWhen>
PyObject* watched_function(PyObject* function, PyObject* const* values, std::size_t flagged_count,
                           PyObject* names) {
  const std::size_t count = flagged_count & ~PY_VECTORCALL_ARGUMENTS_OFFSET;
  VectorArguments given = {{values, count}};
  if (names) given.names = std::span(&g_first_tuple_item.of(names), Py_SIZE(names));
  const nb::object args = nb::steal(PyTuple_New(count));
  if (!args.is_valid()) return nullptr;
  PyObject** items = &g_first_tuple_item.of(args.ptr());
  for (std::size_t i = 0; i < count; ++i) items[i] = Py_NewRef(values[i]);
  nb::object kwargs;
  if (!given.names.empty()) {
    kwargs = nb::steal(PyDict_New());
    if (!kwargs.is_valid()) return nullptr;
    for (std::size_t i = 0; i < given.names.size(); ++i) {
      if (PyDict_SetItem(kwargs.ptr(), given.names[i], given.value_of(i)) < 0) return nullptr;
    }
  }
  return call_watched(
      {function, {args.ptr(), kwargs.ptr()}, is_pure(kWhen, given), kWhen == Pure::kWithoutDropout},
      [&] { return call_builtin(function, args.ptr(), kwargs.ptr()); });
}

PyObject* first_call_of_function(PyObject* function, PyObject* const* values, std::size_t count,
                                 PyObject* names) {
  static constexpr std::array kEntries = {watched_function<Pure::kNever>,
                                          watched_function<Pure::kWithoutOut>,
                                          watched_function<Pure::kWithoutDropout>};
  Pure when = Pure::kNever;
  if (!find_purity(function, when)) return nullptr;
  const vectorcallfunc entry = g_function_vectorcall.of(function) =
      kEntries[static_cast<int>(when)];
  return entry(function, values, count, names);
}

// A method's C function is not told which method it is, so each one gets an entry of its own.
template <std::size_t kCapacity, class Result, class... Arguments>
class WatchedMethods {
 public:
  using Function = Result (*)(Arguments...);

  static Function wrap(nb::handle descriptor, Function original) {
    static constexpr auto entries = []<std::size_t... kIndex>(std::index_sequence<kIndex...>) {
      return std::array<Function, kCapacity>{&entry<kIndex>...};
    }(std::make_index_sequence<kCapacity>());
    for (std::size_t i = 0; i < count_; ++i) {
      if (entries[i] == original) return original;
    }
    if (count_ == kCapacity) throw std::length_error("too many methods to watch");
    methods_[count_] = {descriptor.inc_ref().ptr(), original, Pure::kUnknown};
    return entries[count_++];
  }

 private:
  static constexpr bool kReturnsStatus = std::is_same_v<Result, int>;

  struct Method {
    PyObject* descriptor;
    Function original;
    Pure when;
  };

  template <std::size_t kIndex>
  static Result entry(Arguments... arguments) {
    PyObject* result = call(arguments..., methods_[kIndex]);
    if constexpr (kReturnsStatus) {
      return nb::steal(result).is_valid() ? 0 : -1;
    } else {
      return result;
    }
  }

  [[gnu::noinline]] static PyObject* call(Arguments... arguments, Method& method) {
    if (method.when == Pure::kUnknown && !find_purity(method.descriptor, method.when)) {
      return nullptr;
    }
    // Methods take no `out`.
    return call_watched({method.descriptor, {arguments...}, method.when == Pure::kWithoutOut}, [&] {
      if constexpr (kReturnsStatus) {
        return method.original(arguments...) < 0 ? nullptr : Py_NewRef(Py_None);
      } else {
        return method.original(arguments...);
      }
    });
  }

  static inline std::array<Method, kCapacity> methods_;
  static inline std::size_t count_ = 0;
};

using BinaryMethods = WatchedMethods<512, PyObject*, PyObject*, PyObject*>;
using KeywordMethods = WatchedMethods<1024, PyObject*, PyObject*, PyObject*, PyObject*>;
using ItemSetters = WatchedMethods<1, int, PyObject*, PyObject*, PyObject*>;

template <class Methods, class Slot>
void watch_slot(nb::handle descriptor, Slot& slot) {
  const auto original = function_cast<typename Methods::Function>(slot);
  slot = function_cast<Slot>(Methods::wrap(descriptor, original));
}

void watch(nb::handle callable) {
  PyObject* object = callable.ptr();
  const auto is_slot = [&](const char* name) {
    return Py_IS_TYPE(object, &PyWrapperDescr_Type) &&
           callable.attr("__name__").equal(nb::str(name));
  };
  if (PyCFunction_Check(object)) {
    if (PyCFunction_GetFlags(object) & METH_VARARGS) {
      g_function_vectorcall.of(object) = first_call_of_function;
    }
  } else if (Py_IS_TYPE(object, &PyMethodDescr_Type)) {
    PyMethodDef& method = *method_definition().of(object);
    if (method.ml_flags == (METH_VARARGS | METH_KEYWORDS)) {
      watch_slot<KeywordMethods>(callable, method.ml_meth);
    } else if (!(method.ml_flags & (METH_FASTCALL | METH_KEYWORDS))) {
      watch_slot<BinaryMethods>(callable, method.ml_meth);
    }
  } else if (is_slot("__getitem__")) {
    watch_slot<BinaryMethods>(callable, wrapped_slot().of(object));
  } else if (is_slot("__setitem__")) {
    void*& slot = wrapped_slot().of(object);
    watch_slot<ItemSetters>(callable, slot);
    // They share a slot, which Python fills with a slow function unless they agree.
    wrapped_slot().of(callable.attr("__objclass__").attr("__delitem__").ptr()) = slot;
  } else {
    throw nb::type_error("only functions and methods written in C can be watched");
  }
}

void watch_all(nb::iterable callables, nb::callable purity_of, nb::callable may_exceed_memory,
               int most_copies, nb::callable refusal) {
  g_first_tuple_item = first_tuple_item();
  g_function_vectorcall = function_vectorcall();
  g_purity_of = purity_of.release().ptr();
  g_may_exceed_memory = may_exceed_memory.release().ptr();
  g_most_copies = most_copies;
  g_refusal = refusal.release().ptr();
  for (const nb::handle callable : callables) watch(callable);
}

}  // namespace

void bind_interception(nb::module_ module) {
  interception::bind(module);
  module.def("watch", &watch_all);
  module.def("count_saved_tensor_hooks", [](int change) {
    g_saved_tensor_hooks = std::max(g_saved_tensor_hooks + change, 0);  // Some may predate us.
  });
  module.def("pass_all_tensors_to_python", &pass_all_tensors_to_python);
  static PyMethodDef functions[] = {
      {"call_guarded", function_cast<PyCFunction>(call_guarded), METH_FASTCALL | METH_KEYWORDS},
      {}};
  if (PyModule_AddFunctions(module.ptr(), functions) < 0) throw nb::python_error();
}

}  // namespace oversub::python
