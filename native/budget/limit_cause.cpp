#include "budget/limit_cause.h"

#include <string_view>

#include "budget/ledger.h"

namespace oversub {

const char* host_limit_name() {
  const char* cause = Ledger::instance().host.cause();
  return *cause ? cause : "--host-budget";
}

const char* host_cure() {
  const std::string_view cause = host_limit_name();
  if (cause.find("cgroup") != cause.npos) return "Raise the cgroup's memory limit";
  return cause.find("budget") != cause.npos ? "Raise --host-budget"
                                            : "End other programs that hold RAM";
}

bool is_at_spill_budget() {
  return std::string_view(Ledger::instance().spill.cause()).find("budget") !=
         std::string_view::npos;
}

}  // namespace oversub
