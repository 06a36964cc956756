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
};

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
      .def_ro("shortages", &Usage::shortages);
  nb::class_<host::Holdings>(module, "Holdings")
      .def_ro("anonymous", &host::Holdings::anonymous)
      .def_ro("swapped", &host::Holdings::swapped);

  module.def("usage", [] { return Usage{}; });
  module.def("observe", &host::observe);
  module.def("make_room", &make_host_room, nb::call_guard<nb::gil_scoped_release>());
  module.def("set_host_limit", &host::set_host_limit);
  module.def("set_spill_limit", [](Bytes limit) { Ledger::instance().spill.set_limit(limit); });
  module.def("set_children", &host::set_children);
  module.def("start_watchdog", &host::start_watchdog);
  module.def("stop_watchdog", &host::stop_watchdog);
}

}  // namespace oversub::python
