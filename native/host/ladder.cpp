#include "host/ladder.h"

namespace oversub::host {
namespace {

using namespace std::chrono_literals;

constexpr auto kPagerPatience = 1s;
// A paused thread may hold a lock that the pager or the evictor needs, so it gets a turn this
// often.
constexpr auto kLongestIdlePause = 100ms;
// Other processes of the tree are measured seldom, and make room by themselves.
constexpr auto kTreePatience = 3s;
constexpr Bytes kGrowthForgiven = 16 * kMiB;

}  // namespace

Orders Ladder::decide(const Situation& at) {
  const State& state = at.state;
  const Plan plan = plan_for(state);
  const bool pager_gives = pager_can_give(at);
  const bool evictor_gives = (state.cached > plan.window && at.evictor.can_evict) ||
                             (state.held > plan.keep_share && at.evictor.can_move);
  const bool exhausted = is_to_blame(state) && !pager_gives && !evictor_gives;

  Orders orders{.empty_pools = state.room() < at.usual_slack / 2,
                .ask_pager = state.room() < state.slack,
                .ask_evictor = state.has_files || state.held > plan.keep_share,
                .pause = should_pause(at, plan, pager_gives || evictor_gives),
                .pause_hooks = state.cached > plan.window + plan.lead / 2 && at.evictor.can_evict,
                .refuse = exhausted && state.held > at.granted};
  decide_ending(at, exhausted, orders);
  return orders;
}

bool Ladder::pager_can_give(const Situation& at) {
  const bool gave = at.state.chunks < chunks_ || at.pager_at_disk;
  chunks_ = at.state.chunks;
  if (gave || at.state.room() >= at.usual_slack / 2) pager_gave_at_ = at.now;
  if (gave) progress_at_ = at.now;
  return at.state.chunks > 0 && at.now - pager_gave_at_ < kPagerPatience;
}

bool Ladder::should_pause(const Situation& at, const Plan& plan, bool relief_is_coming) {
  const State& state = at.state;
  const Bytes lead = paused_ ? plan.lead / 2 : plan.lead;
  const Bytes least_room = at.usual_slack * (paused_ ? 5 : 4) / 8;
  // If it is the pager that has used up the slack, to pause the program would not bring it back.
  const Bytes own = state.held + state.cached;
  if (state.room() >= at.usual_slack || own < own_with_slack_) own_with_slack_ = own;
  const bool eats_slack = state.room() < least_room && own > own_with_slack_ + at.usual_slack / 4;
  const bool outruns = (state.cached > plan.window + lead && at.evictor.can_evict) ||
                       (state.held > plan.keep_share + lead && at.evictor.can_move) ||
                       (eats_slack && relief_is_coming);
  if (!paused_ || progress_ != at.evictor.progress) progress_at_ = at.now;
  progress_ = at.evictor.progress;
  return paused_ = outruns && at.now - progress_at_ < kLongestIdlePause;
}

// When it is a neighbour that has brought the limit down, a program that does not grow may go on.
bool Ladder::is_to_blame(const State& state) {
  const Bytes overdraft = excess(state.used(), state.limit);
  if (overdraft == 0 || state.held < held_within_limit_) held_within_limit_ = state.held;
  const Bytes growth = state.held - held_within_limit_;
  return growth > std::min(kGrowthForgiven, excess(overdraft, growth));
}

void Ladder::decide_ending(const Situation& at, bool exhausted, Orders& orders) {
  const State& state = at.state;
  // The first process answers for the tree.
  const Bytes stuck = state.held + state.chunks - (state.is_forked ? state.others : 0);
  if (!exhausted || stuck <= at.last_resorts.signal_at) tolerable_at_ = at.now;
  const bool is_own = stuck - std::min(stuck, state.others) > at.last_resorts.signal_at;
  const bool in_grace = deadline_ != Clock::time_point::max();
  if (!in_grace && at.now - tolerable_at_ > (is_own ? 0s : kTreePatience)) {
    orders.signal = true;
    deadline_ = at.now + at.last_resorts.grace_period;
  }
  // Saving its work takes memory too.
  if (in_grace) orders.refuse = false;
  orders.end = in_grace && (at.now >= deadline_ || (exhausted && stuck > at.last_resorts.end_at));
}

}  // namespace oversub::host
