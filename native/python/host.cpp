#include "ledger/ledger.h"
#include "python/bindings.h"

namespace oversub::python {

void bind_host(nanobind::module_ host) {
  host.def("set_host_limit", [](Bytes limit) { Ledger::instance().host.set_limit(limit); });
  host.def("set_spill_limit", [](Bytes limit) { Ledger::instance().spill.set_limit(limit); });
}

}  // namespace oversub::python
