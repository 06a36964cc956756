#include "host/arrays.h"
#include "host/ending.h"
#include "host/gauge.h"
#include "host/malloc_hooks.h"
#include "host/pause.h"
#include "host/refusal.h"
#include "host/watchdog.h"
#include "ledger/host_room.h"
#include "ledger/ledger.h"
#include "python/bindings.h"

namespace oversub::python {
namespace {

namespace nb = nanobind;

struct AccountUsage {
  explicit AccountUsage(const Account& account)
      : used(account.used()),
        peak(account.peak_used()),
        limit(account.limit()),
        charged(account.charged()) {}

  Bytes used, peak, limit, charged;
};

struct Usage {
  AccountUsage host{Ledger::instance().host};
  AccountUsage spill{Ledger::instance().spill};
  std::uint64_t shortages = Ledger::instance().host_shortages;
  Bytes managed = Ledger::instance().host_managed;
  double paused_seconds = host::seconds_paused();
};

struct Holdings {
  Bytes anonymous, swapped, movable;
};

Holdings observe() {
  const host::State state = host::read_state();
  const host::Arrays& arrays = host::Arrays::instance();
  return {state.held, state.swapped,
          std::min(state.held, excess(arrays.ordinary, arrays.untouched))};
}

void set_host_limits(Bytes limit, Bytes signal_at, Bytes end_at, double grace_period,
                     const nb::bytes& cause) {
  const std::chrono::duration<double> grace(std::min(grace_period, 1e9));
  host::set_host_limits(
      limit, {signal_at, end_at, std::chrono::duration_cast<host::Clock::duration>(grace)},
      {cause.c_str(), cause.size()});
}

bool start_watchdog() {
  [[maybe_unused]] static const int registered = Py_AtExit(host::exit_if_asked_to_end);
  return host::start_watchdog();
}

// Python maps the arenas of its small objects itself. Refused one, it turns to malloc, which
// decides.
void hook_arenas() {
  static PyObjectArenaAllocator plain;
  if (plain.alloc) return;
  PyObject_GetArenaAllocator(&plain);
  PyObjectArenaAllocator hooked = plain;
  hooked.alloc = [](void* context, std::size_t size) {
    // Frames' stacks come from here too, in smaller pieces and with no fallback.
    return host::is_refusing() && size >= kMiB ? nullptr : plain.alloc(context, size);
  };
  PyObject_SetArenaAllocator(&hooked);
}

bool hook_malloc(const nb::bytes& folder) {
  if (!host::hook_malloc({folder.c_str(), folder.size()})) return false;
  hook_arenas();
  return true;
}

// Not `exempt_this_thread`: a Python thread may write to any object, so it must stop with the rest.
void exempt_python_thread() { thread_local const Exemption exemption; }

}  // namespace

void bind_host(nb::module_ module) {
  nb::class_<AccountUsage>(module, "AccountUsage")
      .def_ro("used", &AccountUsage::used)
      .def_ro("peak", &AccountUsage::peak)
      .def_ro("limit", &AccountUsage::limit)
      .def_ro("charged", &AccountUsage::charged);
  nb::class_<Usage>(module, "Usage")
      .def_ro("host", &Usage::host)
      .def_ro("spill", &Usage::spill)
      .def_ro("shortages", &Usage::shortages)
      .def_ro("managed", &Usage::managed)
      .def_ro("paused_seconds", &Usage::paused_seconds);
  nb::class_<Holdings>(module, "Holdings")
      .def_ro("anonymous", &Holdings::anonymous)
      .def_ro("swapped", &Holdings::swapped)
      .def_ro("movable", &Holdings::movable);

  module.def("usage", [] { return Usage{}; });
  module.def("observe", &observe);
  module.def("make_room", &make_host_room, nb::call_guard<nb::gil_scoped_release>());
  module.def("set_host_limits", &set_host_limits);
  module.def("set_spill_limit", [](Bytes limit) { Ledger::instance().spill.set_limit(limit); });
  module.def("set_children", &host::set_children);
  module.def("start_watchdog", &start_watchdog);
  module.def("hook_malloc", &hook_malloc);
  module.def("exempt_this_thread", &exempt_python_thread);
  module.def("stop_watchdog", &host::stop_watchdog);
}

}  // namespace oversub::python
