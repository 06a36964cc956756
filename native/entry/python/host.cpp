#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include "base/notice.h"
#include "base/observers.h"
#include "base/proc_file.h"
#include "budget/budget_table.h"
#include "budget/host_room.h"
#include "budget/ledger.h"
#include "budget/members.h"
#include "entry/python/bindings.h"
#include "entry/python/hidden_api.h"
#include "host/arrays/arrays.h"
#include "host/arrays/disk_traffic.h"
#include "host/arrays/stalls.h"
#include "host/malloc/malloc_hooks.h"
#include "host/malloc/refusal.h"
#include "host/threads/pause.h"
#include "host/watchdog/ending.h"
#include "host/watchdog/gauge.h"
#include "host/watchdog/thresholds.h"
#include "host/watchdog/watchdog.h"

namespace oversub::python {
namespace {

struct AccountUsage {
  explicit AccountUsage(const Account& account)
      : used(account.used()),
        peak(account.peak_used()),
        limit(account.limit()),
        charged(account.charged()),
        own(account.own()),
        own_peak(account.own_peak()) {}

  Bytes used, peak, limit, charged, own, own_peak;
};

struct Usage {
  AccountUsage host{Ledger::instance().host};
  AccountUsage spill{Ledger::instance().spill};
  std::uint64_t shortages = Ledger::instance().host_shortages;
  Bytes managed = Ledger::instance().host_managed;
  double paused_seconds = host::seconds_paused();
  double stalled_seconds = host::seconds_stalled();
  Bytes read = host::disk_traffic().read, written = host::disk_traffic().written;
};

// Of all the budget's processes.
struct Holdings {
  Bytes anonymous, swapped, movable, pinned, charged_to_cgroup;
  Bytes own_fixed;
};

Holdings observe(bool ask_others) {
  if (ask_others) refresh_others();
  const host::State state = host::read_state();
  const OtherProcesses& others = state.other_processes;
  const host::Arrays& arrays = host::Arrays::instance();
  const Bytes movable = std::min(state.own_held(), excess(arrays.ordinary, arrays.untouched));
  return {state.own_held() + others.held,
          state.swapped,
          movable + others.movable_held,
          state.chunks + others.chunks,
          Ledger::instance().host_charged_to_cgroup() + others.charged_to_cgroup,
          state.own_held() - movable};
}

// A budget's file, opened. It outlives this object, since threads may be reading it.
struct BudgetFile {
  BudgetFile(const nb::bytes& path, bool afresh)
      : table(*new BudgetTable({path.c_str(), path.size()},
                               afresh ? Opening::kAfresh : Opening::kExisting)) {}

  // Bytes or a fraction.
  nb::object size(int kind) const {
    const AskedSize asked{table.header().sizes.at(kind)};
    if (!asked) return nb::none();
    return asked.fraction() > 0 ? nb::cast(asked.fraction()) : nb::cast(asked.size());
  }

  void set_size(int kind, nb::handle size, bool replace) {
    const AskedSize asked = size.is_none() ? AskedSize{}
                            : nb::isinstance<nb::float_>(size)
                                ? AskedSize::share(nb::cast<double>(size))
                                : AskedSize::bytes(nb::cast<Bytes>(size));
    std::atomic<std::uint64_t>& word = table.header().sizes.at(kind);
    std::uint64_t automatic = 0;
    replace ? word.store(asked.word) : void(word.compare_exchange_strong(automatic, asked.word));
  }

  // What the other members surely hold and cannot move.
  Bytes fixed() const {
    table.sweep(true);
    Bytes total = 0;
    table.for_each_other([&](const BudgetSlot& slot) {
      total += excess(slot.anonymous, slot.anonymous_elsewhere + slot.movable_held);
    });
    return total;
  }

  BudgetTable& table;
};

void bind_budget(nb::module_ module) {
  nb::exception<ProcessTableError>(module, "BudgetFileError");
  nb::class_<BudgetFile>(module, "BudgetFile")
      .def(nb::init<const nb::bytes&, bool>())
      .def("size", &BudgetFile::size)
      .def("set_size", &BudgetFile::set_size, nb::arg(), nb::arg().none(), nb::arg())
      .def("fixed", &BudgetFile::fixed)
      .def("join",
           [](BudgetFile& file, bool even_without_slot) {
             host::read_state();
             return join_budget(file.table, even_without_slot);
           })
      .def("close", [](BudgetFile& file) { file.table.remove_if_last(); });
  nb::class_<Member>(module, "Member")
      .def_ro("pid", &Member::pid)
      .def_ro("host", &Member::host)
      .def_ro("spill", &Member::spill)
      .def_ro("runs_oversub", &Member::runs_oversub);
  module.def("alert", &alert);
  module.def("members", &budget_members);
  module.def("budget_path",
             [] { return nb::steal(PyUnicode_DecodeFSDefault(budget_path().c_str())); });
  module.def("remove_if_abandoned",
             [](const nb::bytes& path) { ProcessTableFile::remove_if_abandoned(path.c_str()); });
}

void set_host_limits(Bytes limit, Bytes signal_at, Bytes end_at, double grace_period,
                     const nb::bytes& cause) {
  const std::chrono::duration<double> grace(std::min(grace_period, 1e9));
  host::set_host_limits(limit, {signal_at, end_at, std::chrono::duration_cast<Duration>(grace)},
                        {cause.c_str(), cause.size()});
}

// Without a descriptor of the program's. Empty if it cannot be read.
nb::bytes read_file(const nb::bytes& path) {
  const char* name = path.c_str();
  std::string text;
  {
    const nb::gil_scoped_release released;
    for_each_line(name, [&](std::string_view line) { text.append(line) += '\n'; });
  }
  return nb::bytes(text.data(), text.size());
}

bool start_watchdog() {
  [[maybe_unused]] static const int registered = Py_AtExit(host::exit_if_asked_to_end);
  return host::start_watchdog();
}

// PyObjectArenaAllocator.
struct ArenaAllocator {
  void* context;
  void* (*alloc)(void* context, std::size_t size);
  void (*free)(void* context, void* arena, std::size_t size);
};

// Python maps the arenas of its small objects itself. Refused one, it turns to malloc, which
// decides.
void hook_arenas() {
  static ArenaAllocator plain;
  const auto get = api_function<void(ArenaAllocator*)>("PyObject_GetArenaAllocator");
  const auto set = api_function<void(ArenaAllocator*)>("PyObject_SetArenaAllocator");
  if (plain.alloc || !get || !set) return;
  get(&plain);
  ArenaAllocator hooked = plain;
  hooked.alloc = [](void* context, std::size_t size) {
    // Frames' stacks come from here too, in smaller pieces and with no fallback.
    if (size < kMiB) return plain.alloc(context, size);
    void* arena = host::is_refusing() ? nullptr : plain.alloc(context, size);
    // It counts for the line that needed it, which is a sample of the lines that fill it.
    if (arena) observers().small_blocks_sampled(arena, size, 0);
    return arena;
  };
  hooked.free = [](void* context, void* arena, std::size_t size) {
    if (size >= kMiB && observers().is_tracing()) observers().host_array_gone(arena);
    plain.free(context, arena, size);
  };
  set(&hooked);
}

bool hook_malloc(const nb::bytes& folder) {
  if (!host::hook_malloc({folder.c_str(), folder.size()})) return false;
  hook_arenas();
  return true;
}

}  // namespace

void bind_host(nb::module_ module) {
  nb::class_<AccountUsage>(module, "AccountUsage")
      .def_ro("used", &AccountUsage::used)
      .def_ro("peak", &AccountUsage::peak)
      .def_ro("limit", &AccountUsage::limit)
      .def_ro("charged", &AccountUsage::charged)
      .def_ro("own", &AccountUsage::own)
      .def_ro("own_peak", &AccountUsage::own_peak);
  nb::class_<Usage>(module, "Usage")
      .def_ro("host", &Usage::host)
      .def_ro("spill", &Usage::spill)
      .def_ro("shortages", &Usage::shortages)
      .def_ro("managed", &Usage::managed)
      .def_ro("paused_seconds", &Usage::paused_seconds)
      .def_ro("stalled_seconds", &Usage::stalled_seconds)
      .def_ro("read", &Usage::read)
      .def_ro("written", &Usage::written);
  nb::class_<Holdings>(module, "Holdings")
      .def_ro("anonymous", &Holdings::anonymous)
      .def_ro("swapped", &Holdings::swapped)
      .def_ro("movable", &Holdings::movable)
      .def_ro("pinned", &Holdings::pinned)
      .def_ro("charged_to_cgroup", &Holdings::charged_to_cgroup)
      .def_ro("own_fixed", &Holdings::own_fixed);
  bind_budget(module);

  module.def("usage", [] { return Usage{}; });
  module.def("observe", &observe, nb::arg("ask_others") = true);
  module.def("make_room", &make_host_room, nb::call_guard<nb::gil_scoped_release>());
  module.def("set_host_limits", &set_host_limits);
  module.def("set_spill_limit", &host::set_spill_limit);
  module.def("watch_this_fork", &host::watch_this_fork);
  module.def("start_watchdog", &start_watchdog);
  module.def("hook_malloc", &hook_malloc);
  module.def("read_file", &read_file);
  module.def("stop_watchdog", &host::stop_watchdog);
}

}  // namespace oversub::python
