#include "host/watchdog/unmanaged_children.h"

#include <algorithm>
#include <csignal>
#include <utility>

#include "base/notice.h"
#include "budget/limit_cause.h"
#include "host/libraries/advice.h"
#include "host/watchdog/ending.h"
#include "host/watchdog/gauge.h"
#include "host/watchdog/thresholds.h"
#include "host/watchdog/watchdog.h"

namespace oversub::host {

bool UnmanagedChildren::publish(const std::map<ProcessId, Bytes>& held, BudgetHeader& header) {
  std::erase_if(all_, [&](const auto& entry) { return !held.contains(entry.first); });
  Bytes total = 0, blame = 0, most = 0;
  pid_t largest = 0;
  for (const auto& [process, bytes] : held) {
    Child& child = all_[process];
    child.held = bytes;
    child.held_within_limit = std::min(child.held_within_limit, bytes);
    total += bytes;
    blame = std::max(blame, child.blame());
    if (bytes > most) most = bytes, largest = process.pid;
  }
  header.largest_unmanaged = largest;
  header.largest_unmanaged_holds = most;
  header.unmanaged_blame = blame;
  return total > header.unmanaged.exchange(total) + kMiB;
}

void UnmanagedChildren::end_one_if_to_blame(BudgetHeader& header) {
  if (all_.empty()) return;
  const State state = read_state();
  const LastResorts resorts = last_resorts();
  const Instant now = Clock::now();
  if (state.used() <= state.limit) {
    for (auto& [process, child] : all_) child.held_within_limit = child.held;
    header.unmanaged_blame = 0;
  }
  const BudgetSlot& own = shared_budget()->own();
  const bool can_give = state.other_processes.movable + own.movable_held + own.movable_rest >= kMiB;
  const bool is_dire = !can_give && state.stuck() > resorts.end_at;

  if (all_.contains(asked_to_end_)) {
    header.ending_unmanaged_until = now + 1s;
    if (now < deadline_ && !is_dire) return;
    alert(Message("ending process %d: %s, and it did not end when asked", asked_to_end_.pid,
                  describe_use(state).c_str()));
    return send_signal(std::exchange(asked_to_end_, {}), SIGKILL);
  }

  const auto& [process, worst] =
      *std::ranges::max_element(all_, {}, [](const auto& entry) { return entry.second.blame(); });
  const bool is_to_blame =
      has_outgrown(worst.blame(), excess(state.used(), state.limit)) &&
      worst.blame() >= std::max<Bytes>(state.other_processes.blame, own.blame) &&
      (is_dire || !(state.other_processes.is_ending || own.is_ending));
  if (can_give || !is_to_blame || state.stuck() <= resorts.signal_at) {
    return intolerable_since_.reset();
  }
  // Never on the word of one scan.
  if (!intolerable_since_) return void(intolerable_since_ = now);
  if (!is_dire && now < *intolerable_since_ + kPatienceForOthers) return;

  alert_out_of_memory(Message(
      "out of host memory: %s, and nothing more can move to disk. Process %d (%s), which does not "
      "run oversub, has grown most, to %s. %s, or free some memory. Sending it "
      "SIGTERM: it has %g s to save its work%s",
      describe_use(state).c_str(), process.pid, name_of(process.pid).c_str(),
      format_bytes(worst.held).c_str(), host_cure(), seconds(resorts.grace_period),
      advise_on_libraries().text.c_str()));
  intolerable_since_.reset();
  asked_to_end_ = process;
  deadline_ = now + resorts.grace_period;
  header.ending_unmanaged_until = now + 1s;
  tell_ancestors_of(process.pid, resorts.grace_period);
  send_signal(process, SIGTERM);
}

}  // namespace oversub::host
