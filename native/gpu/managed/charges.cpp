#include "gpu/managed/charges.h"

#include <algorithm>
#include <utility>

#include "base/fork_handlers.h"
#include "budget/host_room.h"
#include "budget/ledger.h"
#include "budget/limit_cause.h"
#include "gpu/tiers/gpu.h"

namespace oversub::managed {
namespace {

constexpr Bytes kPage = 4 * kKiB;
// Far past any budget, and safe to add to.
constexpr Bytes kLargestCost = Bytes{1} << 62;

}  // namespace

Charges& Charges::instance() {
  static Charges& charges = *new Charges;
  return charges;
}

// A child that is forked once CUDA is in use cannot use it, and our lock may be held there.
Charges::Charges() {
  const auto in_child = [] {
    instance().forked_ = instance().total_ > 0;
    if (!instance().forked_) new (&instance().mutex_) std::mutex;
  };
  on_fork(ForkStage::kGpu, {.in_child = in_child});
}

Bytes Charges::cost_of(Bytes size) {
  return round_up(std::min(size, kLargestCost), size < kGranule ? kPage : kGranule);
}

// The governor takes all that is charged to be in RAM already, and adds what is still available.
// Managed memory may not be there yet, so each charge would raise the limit for the next one.
Bytes Charges::limit() {
  const Bytes in_force = Ledger::instance().host.limit();
  const Bytes total = total_, trusted = trusted_limit_;
  const bool anew = total == 0 || trusted == ~Bytes{0};
  trusted_limit_ = anew ? in_force : std::max(trusted, excess(in_force, total));
  return std::min<Bytes>(in_force, trusted_limit_);
}

bool Charges::charge(Bytes cost, Bytes reserve) {
  Ledger& ledger = Ledger::instance();
  if (cost >= kMiB) ledger.observe();
  const Bytes not_ours_to_charge = excess(ledger.host.limit(), ledger.host.capacity());
  if (ledger.host.charged() + not_ours_to_charge + cost + reserve > limit()) return false;
  // The cache of host arrays may be in the way, and gives way when it is asked to.
  if (!ledger.host.charge(cost) && !(make_host_room(cost) && ledger.host.charge(cost)))
    return false;
  total_ += cost;
  return true;
}

// None of it can ever be given back, so it must leave the slack that the program grows into.
bool Charges::charge_making_room(Bytes cost) {
  const Ledger& ledger = Ledger::instance();
  const Bytes slack = ledger.host_slack;
  if (charge(cost, slack)) return true;
  const Bytes untrusted = excess(ledger.host.limit(), limit());
  const bool hopeless = total_ + cost + slack > limit();
  return !hopeless && make_host_room(cost + slack + untrusted) && charge(cost, 0);
}

void Charges::refund(Bytes cost) {
  total_ -= cost;
  Ledger::instance().host.refund(cost);
}

std::string Charges::explain_refusal(Bytes size) {
  const Account& host = Ledger::instance().host;
  return "cannot allocate " + format_bytes(size) +
         " of managed memory, which takes its whole size in RAM and cannot go to disk: " +
         format_bytes(host.used()) + " of the host budget of " + format_bytes(limit()) +
         " is in use, " + format_bytes(total_) + " of it as managed memory. The limit is " +
         host_limit_name() + ". Up to " +
         format_at_most(
             round_down(excess(limit(), host.used() + Ledger::instance().host_slack + 2 * kGranule),
                        kGranule)) +
         " would fit. " + host_cure();
}

void Charges::attach(CUdeviceptr address, Entry entry) {
  std::lock_guard lock(mutex_);
  // An earlier entry there went with a context whose end we did not see.
  refund(std::exchange(entries_[address], entry).cost);
}

std::optional<Charges::Entry> Charges::detach(CUdeviceptr address) {
  if (empty()) return std::nullopt;
  std::lock_guard lock(mutex_);
  const auto entry = entries_.extract(address);
  return entry ? std::optional(entry.mapped()) : std::nullopt;
}

bool Charges::free(CUdeviceptr address) {
  const auto entry = detach(address);
  if (!entry) return false;
  driver().cuMemFree(address) == CUDA_SUCCESS ? refund(entry->cost) : attach(address, *entry);
  return true;
}

void Charges::refund_context(CUcontext context) {
  if (empty()) return;
  std::lock_guard lock(mutex_);
  std::erase_if(entries_, [&](const auto& entry) {
    if (entry.second.context == context) refund(entry.second.cost);
    return entry.second.context == context;
  });
}

}  // namespace oversub::managed
