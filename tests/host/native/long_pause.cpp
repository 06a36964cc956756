// A program has eaten the slack, and a pager is at the disk with nothing to show for it.
#include "host/watchdog/escalation.h"

using namespace oversub;
using namespace std::chrono_literals;

// Up to a minute.
extern "C" int milliseconds_of_first_pause(bool is_anothers) {
  host::Ladder ladder;
  host::Situation at{};
  at.state.limit = 1024 * kMiB;
  at.state.slack = at.usual_slack = 32 * kMiB;
  at.state.chunks = at.state.held = 256 * kMiB;
  at.pager_at_disk = !is_anothers;
  at.state.company.movable = is_anothers ? 64 * kMiB : 0;
  at.last_resorts = {2048 * kMiB, 2048 * kMiB, 10s};
  ladder.decide(at);
  at.state.held = 760 * kMiB;
  int paused = 0;
  for (; paused < 60'000 && ladder.decide(at).pause; at.now += 1ms) {
    ++paused;
    at.state.company.progress += is_anothers;
  }
  return paused;
}
