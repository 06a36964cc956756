#include "entry/python/torch_interception.h"

#include <atomic>
#include <utility>

#include "base/fast_thread_local.h"
#include "entry/frameworks/torch_kernels.h"
#include "entry/python/bindings.h"

namespace oversub::python::interception {
namespace {

using torch_kernels::Group;

PyObject* g_register = nullptr;  // Until it is set, kernels are on from their registration.
Overflow g_registered = Overflow::kNone;
// Atomic for a daemon thread, which Python ends without the GIL.
std::atomic<Overflow> g_enabled = Overflow::kNone;
std::atomic<int> g_holds = 0, g_holds_for_all = 0;
OVERSUB_FAST_THREAD_LOCAL int t_holds = 0, t_holds_for_all = 0;

Overflow wanted(Overflow now) { return g_holds > 0 ? Overflow::kMemory : now; }

[[gnu::noinline]] void enable(Overflow stage) {
  if (!g_register) return;
  g_enabled = stage;
  torch_kernels::set_enabled(Group::kRereading, stage >= Overflow::kDevice);
  torch_kernels::set_enabled(Group::kOthers, stage >= Overflow::kMemory);
}

// Registering takes a while, so each stage waits until it is first needed.
[[gnu::noinline]] bool register_up_to(Overflow stage) {
  // A tensor subclass or a mode may call back in meanwhile.
  static thread_local bool is_registering = false;
  if (!g_register || std::exchange(is_registering, true)) return true;
  PyObject* everything = stage == Overflow::kMemory ? Py_True : Py_False;
  const nb::object done = nb::steal(PyObject_CallFunctionObjArgs(g_register, everything, nullptr));
  is_registering = false;
  if (done.is_valid()) g_registered = std::max(g_registered, stage);
  enable(wanted(overflow()));  // Other threads have run, and the new kernels are on.
  return done.is_valid();
}

// Takes a function and its arguments. Written by hand, so that errors and a thread's end pass.
template <bool kForAllThreads>
PyObject* call_held(PyObject*, PyObject* const* values, Py_ssize_t count, PyObject* names) {
  if (count < 1) return PyErr_Format(PyExc_TypeError, "expected a function");
  const Hold hold(kForAllThreads);
  const OverflowGuardScope scope(OverflowGuard::allow);
  return hold ? PyObject_Vectorcall(values[0], values + 1, count - 1, names) : nullptr;
}

}  // namespace

bool follow(Overflow now) {
  const Overflow stage = wanted(now);
  if (stage > g_registered) return register_up_to(stage);
  if (stage != g_enabled) enable(stage);
  return true;
}

bool is_needed(Overflow now) {
  return now == Overflow::kMemory || t_holds > 0 || g_holds_for_all > 0;
}

Hold::Hold(bool for_all_threads) : for_all_threads_(for_all_threads) {
  ++g_holds;
  ++t_holds;
  if (for_all_threads) ++g_holds_for_all, ++t_holds_for_all;
  is_on_ = follow(Overflow::kMemory);
}

Hold::~Hold() {
  if (for_all_threads_) --g_holds_for_all, --t_holds_for_all;
  --t_holds;
  if (--g_holds > 0) return;
  if (const Overflow now = overflow(); now != g_enabled) enable(now);
}

void bind(nb::module_& module) {
  module.def("attach", [](nb::callable callback) {
    g_register = callback.release().ptr();
    g_registered = Overflow::kNone;
    enable(Overflow::kNone);
  });
  module.def("drop_holds_of_other_threads", [] {
    g_holds = t_holds;
    g_holds_for_all = t_holds_for_all;
  });
  module.def("add_kernel", [](nb::callable register_kernel, std::uint16_t key, bool rereads) {
    torch_kernels::add(rereads ? Group::kRereading : Group::kOthers, key,
                       [&] { register_kernel(); });
  });
  static PyMethodDef functions[] = {
      {"is_needed",
       [](PyObject*, PyObject*) {
         const Overflow now = overflow();
         return follow(now) ? PyBool_FromLong(!g_register || is_needed(now)) : nullptr;
       },
       METH_NOARGS},
      {"call_held", function_cast<PyCFunction>(call_held<false>), METH_FASTCALL | METH_KEYWORDS},
      {"call_held_for_all_threads", function_cast<PyCFunction>(call_held<true>),
       METH_FASTCALL | METH_KEYWORDS},
      {}};
  if (PyModule_AddFunctions(module.ptr(), functions) < 0) throw nb::python_error();
}

}  // namespace oversub::python::interception
