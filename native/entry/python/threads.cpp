// What it takes to run Python on a thread that the program does not notice.
#include <pthread.h>
#include <unistd.h>

#include <atomic>
#include <chrono>
#include <mutex>
#include <optional>
#include <stdexcept>
#include <utility>

#include "base/bytes.h"
#include "base/exemption.h"
#include "base/own_threads.h"
#include "base/signals_blocked.h"
#include "base/wakeup.h"
#include "entry/python/bindings.h"
#include "entry/python/builtin_hook.h"
#include "entry/python/gc_hold.h"
#include "entry/python/hidden_api.h"
#include "host/fork.h"

namespace oversub::python {
namespace {

// Calls `work` again and again, and rests for as many seconds as it returns. `threading` and
// `_thread` do not know the thread, and while it rests it has no frame. It takes no signal, and
// runs none of the program's finalizers, tracers or profilers.
class PeriodicThread {
 public:
  PeriodicThread(const nb::callable& work, double first_rest, nb::handle gc)
      : state_(*new State{.work = work.inc_ref().ptr(), .rest = first_rest}) {
    gc_hold::prepare(gc);
    gc_hold::end();  // A fork may have come in the middle of a call.
    latest_ = &state_;
    host::enclose_bare_forks(between_calls);
    if (!create_thread()) throw std::runtime_error("cannot start a thread");
    // A fork while Python is registering the thread would leave the child a lock that is taken.
    const nb::gil_scoped_release released;
    while (!state_.registered.wait(1s)) {
    }
  }

  // Waits for a call that is under way. False if the thread was not running in this process.
  bool stop() {
    if (getpid() != pid_ || std::exchange(stopped_, true)) return false;
    const nb::gil_scoped_release released;
    state_.stopping.set();
    pthread_join(thread_, nullptr);
    return true;
  }

 private:
  static constexpr Bytes kStackSize = kMiB;

  // Never freed, since the thread may outlive this object and Python itself.
  struct State {
    PyObject* work;
    double rest;
    Notification registered, stopping;
    // Held while the thread has the GIL, or waits for it.
    std::timed_mutex at_work;
  };

  static inline std::atomic<State*> latest_{nullptr};
  static inline const auto has_gil_ = api_function<int()>("PyGILState_Check");
  static inline const auto enter_tracing_ =
      api_function<void(PyThreadState*)>("PyThreadState_EnterTracing");

  // A child that Python has not prepared would wait for ever to hand the GIL to this thread.
  static void between_calls(FunctionRef<void()> fork) {
    std::unique_lock resting(latest_.load()->at_work, std::try_to_lock);
    if (!resting) {
      std::optional<nb::gil_scoped_release> released;
      if (Py_IsInitialized() && has_gil_ && has_gil_()) released.emplace();
      std::ignore = resting.try_lock_for(1s);
    }
    fork();
  }

  bool create_thread() {
    pthread_attr_t attributes;
    pthread_attr_init(&attributes);
    pthread_attr_setstacksize(&attributes, kStackSize);
    const Exemption exemption;
    const SignalsBlocked blocked;
    const int error = pthread_create(&thread_, &attributes, run, &state_);
    pthread_attr_destroy(&attributes);
    return error == 0;
  }

  // No destructor here may need the GIL: at exit, Python unwinds a thread that asks for it.
  static void* run(void* argument) {
    State& state = *static_cast<State*>(argument);
    use_own_heap();
    exempt_python_thread();
    pthread_setname_np(pthread_self(), "oversub-govern");
    std::unique_lock at_work(state.at_work);
    const PyGILState_STATE entry = PyGILState_Ensure();
    turn_tracing_off(PyThreadState_Get());
    state.registered.set();
    while (rest(state, at_work)) call(state);
    PyGILState_Release(entry);
    return nullptr;
  }

  static void turn_tracing_off(PyThreadState* thread) {
#if PY_VERSION_HEX >= 0x030b0000
    if (enter_tracing_) enter_tracing_(thread);
#else
    ++thread->tracing;
#endif
  }

  // False if it is time to stop.
  static bool rest(State& state, std::unique_lock<std::timed_mutex>& at_work) {
    PyThreadState* thread = PyEval_SaveThread();
    at_work.unlock();
    const bool stopping = state.stopping.wait(duration_cast<Duration>(state.rest * 1s));
    at_work.lock();
    PyEval_RestoreThread(thread);
    return !stopping;
  }

  static void call(State& state) {
    gc_hold::begin();
    PyObject* result = PyObject_CallNoArgs(state.work);
    if (result && PyFloat_Check(result)) state.rest = PyFloat_AsDouble(result);
    Py_XDECREF(result);
    PyErr_Clear();
    gc_hold::end();
  }

  State& state_;
  pthread_t thread_;
  const pid_t pid_ = getpid();
  bool stopped_ = false;
};

BuiltinHook g_fork, g_forkpty;
PyObject* g_before_fork = nullptr;

template <BuiltinHook& hook>
PyObject* surrounded(PyObject*, PyObject*) {
  const nb::object after = nb::steal(PyObject_CallNoArgs(g_before_fork));
  if (!after.is_valid()) return nullptr;
  PyObject* result = hook.call_original();
  const nb::error_scope forks_own_error;
  Py_XDECREF(PyObject_CallNoArgs(after.ptr()));
  PyErr_Clear();
  return result;
}

// `before` returns what to call afterwards, in both processes. Unlike os.register_at_fork's
// handlers, the two enclose the fork's warning in every Python.
void surround_forks(nb::handle fork, nb::handle forkpty, const nb::callable& before) {
  g_before_fork = before.inc_ref().ptr();
  g_fork.install(fork, surrounded<g_fork>);
  g_forkpty.install(forkpty, surrounded<g_forkpty>);
}

}  // namespace

void bind_threads(nb::module_ module) {
  nb::class_<PeriodicThread>(module, "PeriodicThread")
      .def(nb::init<const nb::callable&, double, nb::handle>())
      .def("stop", &PeriodicThread::stop);
  module.def("surround_forks", &surround_forks);
}

}  // namespace oversub::python
