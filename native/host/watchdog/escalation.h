#pragma once

#include "base/wakeup.h"
#include "host/arrays/evictor.h"
#include "host/watchdog/plan.h"

namespace oversub::host {

// A figure that includes other processes can be wrong for a moment, so nobody is ended for it
// sooner than this.
inline constexpr std::chrono::milliseconds kPatienceForOthers{500};

// When it is a neighbour that has brought the limit down, a process that does not grow may go on.
inline bool has_outgrown(Bytes growth, Bytes overdraft) {
  return growth > std::min(16 * kMiB, excess(overdraft, growth));
}

// The governor's thresholds above the limit.
struct LastResorts {
  Bytes signal_at = 0;
  Bytes end_at = 0;
  Clock::duration grace_period{};
};

struct Situation {
  Clock::time_point now;
  State state;
  Bytes usual_slack;
  EvictorStatus evictor;
  bool pager_at_disk;
  bool waits_for_turn;
  // The program may grow to this after a refusal, to handle the error.
  Bytes granted;
  LastResorts last_resorts;
};

struct Actions {
  bool empty_pools = false;
  bool ask_pager = false;
  bool ask_evictor = false;
  bool pause = false;
  // The evictor alone can end this pause, and it needs none of the pager's locks.
  bool pause_hooks = false;
  // The cache has gone on growing, though the program should have stopped.
  bool pause_faults = false;
  bool refuse = false;
  bool signal = false;
  bool end = false;
};

// Decides how far to escalate. Reads nothing and changes nothing outside itself.
class Escalation {
 public:
  Actions decide(const Situation&);

  // As of the last decision.
  bool pager_gives() const { return pager_gives_; }
  Bytes blame() const { return blame_; }
  bool in_grace() const { return deadline_ != Clock::time_point::max(); }

 private:
  bool pager_can_give(const Situation&);
  bool should_pause(const Situation&, const Plan&, bool relief_is_coming);
  bool is_to_blame(const State&);
  void decide_ending(const Situation&, bool exhausted, Actions&);

  bool pager_gives_ = false;
  Bytes blame_ = 0;
  Bytes chunks_ = 0;
  Clock::time_point pager_gave_at_;
  Clock::time_point waiting_for_disk_since_;
  std::uint64_t progress_ = 0;
  Clock::time_point progress_at_;
  bool paused_ = false;
  Bytes own_with_slack_ = ~Bytes{0};
  Bytes held_within_limit_ = ~Bytes{0};
  Clock::time_point tolerable_at_;
  Clock::time_point deadline_ = Clock::time_point::max();
};

}  // namespace oversub::host
