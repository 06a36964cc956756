#include "host/watchdog/escalation.h"

namespace oversub::host {
namespace {

constexpr auto kPagerPatience = 1s;
// A paused thread may hold a lock that the pager or the evictor needs, so it gets a turn this
// often.
constexpr auto kLongestIdlePause = 100ms;
// One that thrashes reads for as long as it takes to pause it again.
constexpr auto kLongestPauseForTurn = 500ms;

}  // namespace

Actions Escalation::decide(const Situation& at) {
  const State& state = at.state;
  const Plan plan = plan_for(state);
  pager_gives_ = pager_can_give(at);
  const bool evictor_gives = (state.cached > plan.window && at.evictor.can_evict) ||
                             (state.held > plan.keep_share && at.evictor.can_move);
  const bool relief_is_coming =
      pager_gives_ || evictor_gives || state.other_processes.movable >= kMiB;
  const bool exhausted = is_to_blame(state) && !relief_is_coming;

  Actions actions{
      .empty_pools = state.own_room() < at.usual_slack / 2,
      .ask_pager = state.own_room() < state.slack,
      .ask_evictor = state.has_files || state.held > plan.keep_share,
      .pause = should_pause(at, plan, relief_is_coming),
      .pause_hooks = (state.cached > plan.window + plan.lead / 2 && at.evictor.can_evict) ||
                     (state.held > plan.keep_share + plan.lead && at.evictor.can_move),
      .pause_faults =
          state.cached > plan.window + plan.lead + plan.braking / 4 && at.evictor.can_evict,
      .refuse = exhausted && state.own_held() > at.granted};
  decide_ending(at, exhausted, actions);
  return actions;
}

bool Escalation::pager_can_give(const Situation& at) {
  const bool shrank = at.state.chunks < chunks_, gave = shrank || at.pager_at_disk;
  chunks_ = at.state.chunks;
  if (gave || at.state.own_room() >= at.usual_slack / 2) pager_gave_at_ = at.now;
  // A mover that seems to be at the disk may be waiting for a paused thread's lock in the driver.
  if (shrank || !paused_) waiting_for_disk_since_ = at.now;
  if (gave && at.now - waiting_for_disk_since_ < kPagerPatience) progress_at_ = at.now;
  return at.state.chunks > 0 && at.now - pager_gave_at_ < kPagerPatience;
}

bool Escalation::should_pause(const Situation& at, const Plan& plan, bool relief_is_coming) {
  const State& state = at.state;
  const Bytes lead = paused_ ? plan.lead / 2 : plan.lead;
  // Another process that is behind with its moves needs more time than a pager.
  const Bytes reserve = state.other_processes.behind > 0 ? plan.braking : 0;
  const Bytes least_room = reserve + at.usual_slack * (paused_ ? 5 : 4) / 8;
  // If it is the pager that has used up the slack, to pause the program would not bring it back.
  const Bytes own = state.own_held() + state.cached;
  if (state.room() >= reserve + at.usual_slack || own < own_with_slack_) own_with_slack_ = own;
  const bool eats_slack = state.room() < least_room && own > own_with_slack_ + at.usual_slack / 4;
  const bool outruns = (state.cached > plan.window + lead && at.evictor.can_evict) ||
                       (state.held > plan.keep_share + lead && at.evictor.can_move) ||
                       (eats_slack && relief_is_coming);
  // Their data may only be going to and fro.
  const bool awaits_others = eats_slack && at.now - waiting_for_disk_since_ < 3 * kPagerPatience;
  const std::uint64_t progress =
      at.evictor.progress + (awaits_others ? state.other_processes.progress : 0);
  if (!paused_ || progress_ != progress) progress_at_ = at.now;
  progress_ = progress;
  const Duration idle = at.now - progress_at_;
  return paused_ = (outruns && idle < kLongestIdlePause) ||
                   (!outruns && at.waits_for_turn && !in_grace() && idle < kLongestPauseForTurn);
}

bool Escalation::is_to_blame(const State& state) {
  const Bytes overdraft = excess(state.used(), state.limit), held = state.own_held();
  if (overdraft == 0 || held < held_within_limit_) held_within_limit_ = held;
  blame_ = held - held_within_limit_;
  return has_outgrown(blame_, overdraft);
}

// Of several processes, only the one that has grown most is ended, and one at a time.
void Escalation::decide_ending(const Situation& at, bool exhausted, Actions& actions) {
  const State& state = at.state;
  const LastResorts& resorts = at.last_resorts;
  const bool is_dire = state.stuck() > resorts.end_at;
  const bool is_own = state.stuck() - state.others > resorts.signal_at;
  const bool is_worst =
      blame_ >= state.other_processes.blame && (is_dire || !state.other_processes.is_ending);
  if (!exhausted || state.stuck() <= resorts.signal_at || !(is_own || is_worst)) {
    tolerable_at_ = at.now;
  }
  const bool was_in_grace = in_grace();
  const bool is_sure = is_own || (is_dire && blame_ > excess(resorts.signal_at, state.limit));
  if (!was_in_grace && at.now - tolerable_at_ > (is_sure ? 0ms : kPatienceForOthers)) {
    actions.signal = true;
    deadline_ = at.now + resorts.grace_period;
  }
  // Saving its work takes memory too.
  if (was_in_grace) actions.refuse = false;
  actions.end = was_in_grace && (at.now >= deadline_ || (exhausted && is_dire));
}

}  // namespace oversub::host
