#include "host/watchdog/thresholds.h"

#include <set>
#include <string>

#include "budget/budget_table.h"
#include "budget/ledger.h"
#include "host/watchdog/gauge.h"

namespace oversub::host {
namespace {

constinit std::atomic<bool> g_has_governor{false};
constinit std::atomic<Bytes> g_signal_at{0};
constinit std::atomic<Bytes> g_end_at{0};
constinit std::atomic<Duration> g_grace_period{};
// Its last byte stays 0.
constinit char g_followed_cause[sizeof BudgetHeader::cause + 1];

// There are few causes, and any thread may be reading any of them.
const char* lasting(std::string_view cause) {
  static auto& causes = *new std::set<std::string, std::less<>>;
  return causes.emplace(cause).first->c_str();
}

void put_in_force(Bytes limit, const LastResorts& resorts, const char* cause) {
  Ledger::instance().host.set_cause(cause);
  g_signal_at = resorts.signal_at;
  g_end_at = resorts.end_at;
  g_grace_period = resorts.grace_period;
  set_limit(limit);
}

}  // namespace

void set_host_limits(Bytes limit, const LastResorts& resorts, std::string_view cause) {
  g_has_governor = true;
  const bool fell = limit + usual_slack() / 2 < Ledger::instance().host.limit();
  put_in_force(limit, resorts, lasting(cause));
  BudgetRoster* budget = shared_budget();
  if (!budget) return;
  BudgetHeader& header = budget->header();
  header.signal_at = resorts.signal_at;
  header.end_at = resorts.end_at;
  header.grace_period = resorts.grace_period;
  header.host_limit = limit;
  for (std::size_t at = 0; at < header.cause.size(); ++at) {
    header.cause[at].store(at < cause.size() ? cause[at] : '\0', std::memory_order_relaxed);
  }
  if (fell) wake_watchdogs();
}

void set_spill_limit(Bytes limit, std::string_view cause, bool pass_on) {
  Ledger::instance().spill.set_cause(lasting(cause));
  Ledger::instance().spill.set_limit(limit);
  if (BudgetRoster* budget = shared_budget(); budget && pass_on) {
    budget->header().spill_limit = limit;
  }
}

LastResorts last_resorts() { return {g_signal_at, g_end_at, g_grace_period}; }

void follow_limits_unless_governed() {
  const BudgetRoster* budget = shared_budget();
  if (g_has_governor || !budget || budget->header().host_limit == 0) return;
  const BudgetHeader& header = budget->header();
  for (std::size_t at = 0; at < header.cause.size(); ++at) {
    if (const char letter = header.cause[at]; g_followed_cause[at] != letter) {
      g_followed_cause[at] = letter;
    }
  }
  put_in_force(header.host_limit, {header.signal_at, header.end_at, header.grace_period},
               g_followed_cause);
  Ledger::instance().spill.set_limit(header.spill_limit);
}

void forget_governor() { g_has_governor = false; }

}  // namespace oversub::host
