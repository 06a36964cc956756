#include "gpu/pager/move_engine.h"

#include "gpu/pager/threads.h"

namespace oversub {
namespace {

constexpr Duration kLongestPoll = 200us;

}  // namespace

void MoveEngine::update_pressure() {
  const bool off_device = residence_.bytes_in(Tier::kDevice) < residence_.allocated();
  const bool over_budget = residence_.pool(Tier::kDevice).shortfall() > 0;
  overflow_ = limits_.overflow();
  recent_capacity_.store(limits_.operand_capacity(), std::memory_order_relaxed);
  recent_live_.store(chunks_.live(), std::memory_order_relaxed);
  has_spilled_ |= residence_.bytes_in(Tier::kHost) > 0;
  if (options_.moves && off_device) has_left_unmapped_ = true;
  is_pressured_ =
      options_.moves && (off_device || over_budget || !demands_.empty() || expelling_ > 0);
  // The lock is worth avoiding only while the scheduler keeps taking it.
  const bool is_starving = !demands_.empty() && demands_.front()->starved;
  const bool defers = is_pressured_ && scheduler_is_polling_ && !monitor_.stopping &&
                      !is_starving && !search_.has_fresh_suspect() && !options_.torture;
  // Never both open: a call on the fast path would miss that its block has just been freed.
  if (!defers) chunks_.backlog.set_open(false);
  fast_path_.update(!is_pressured_ && !options_.torture && chunks_.backlog.is_closed_and_empty());
  if (defers) chunks_.backlog.set_open(true);
}

void MoveEngine::request_plan() {
  update_pressure();
  if (!std::exchange(plan_requested_, true) && !scheduler_is_polling_) wake();
}

void MoveEngine::plan() {
  monitor_.catch_up();
  update_pressure();
  if (!is_pressured_ || monitor_.stopping) return;
  // A pass looks at every chunk. With very many, it must not take over the lock.
  const Instant start = Clock::now();
  if (start < next_plan_) return request_plan();

  Demand* demand = demands_.front();
  if (demand) {
    demand->forget_freed();
    demand->assign(limits_.movable_capacity(Tier::kDevice), limits_.movable_capacity(Tier::kHost),
                   tiers_.gpu.maps_host());
  }
  if (tiers_.host_share.pagers() > 1) limits_.share_host_tier();
  planner_.plan({demand, chunks_.calls, limits_.chunk_size(), limits_.host_spare(),
                 options_.prefetch, options_.torture, tiers_.gpu.maps_host()});
  const Duration cost = since(start);
  next_plan_ = cost > 200us ? start + std::min<Duration>(3 * cost, cost + 5ms) : Instant{};
  hire_workers();
}

void MoveEngine::plan_now() {
  if (options_.torture) next_plan_ = {};
  plan();
  wake_workers(0);
  request_plan();  // The scheduler watches the fences.
}

void MoveEngine::plan_if_due() {
  if (Clock::now() < next_plan_ || (!plan_requested_ && since(last_scheduled_plan_) <= 10ms))
    return;
  if (std::exchange(plan_requested_, false)) last_news_ = Clock::now();
  plan();
  last_scheduled_plan_ = Clock::now();
  wake_workers(0);
}

// The driver cannot tell us when work ends, so ask, less and less often while nothing happens. Each
// question takes the driver's lock, which the program needs for its launches unless it is waiting.
void MoveEngine::pause(bool is_watching) {
  const Duration shortest = demands_.empty() ? kLongestPoll : 50us;
  const Duration quiet = since(last_news_);
  Duration time = is_watching ? 20ms : 250ms;
  if (plan_requested_ ||
      (is_watching && (tiers_.fences.outstanding() || quiet < 16 * kLongestPoll))) {
    time = plan_requested_ ? shortest : std::clamp<Duration>(quiet / 16, shortest, 2ms);
  }
  scheduler_is_polling_ = time <= kLongestPoll;
  update_pressure();
  const bool is_behind = !scheduler_is_polling_ && !chunks_.backlog.is_empty();
  if (!monitor_.stopping && !is_behind) scheduler_wanted_.wait_for(time);
  monitor_.catch_up();
}

void MoveEngine::hire_workers() {
  const int unstaffed = static_cast<int>(residence_.queued()) - idle_workers_;
  for (int hired = 0; hired < unstaffed && workers_.size() < kMaxMoves; ++hired) {
    const int slot = static_cast<int>(workers_.size());
    try {
      workers_.push_back(
          start_thread("oversub-mover", tiers_.gpu.context(), [this, slot] { work(slot); }));
    } catch (const std::system_error&) {
      break;  // Those that we have will get to it.
    }
    ++idle_workers_;
  }
}

// Waking a thread is a slow system call, so it is done with the lock released.
void MoveEngine::wake_workers(std::size_t moves_to_leave) {
  const std::size_t moves = excess(residence_.queued(), moves_to_leave);
  if (moves == 0) return;
  monitor_.unlocked([&] {
    for (std::size_t move = 0; move < moves; ++move) work_queued_.notify_one();
  });
}

void MoveEngine::work(int slot) {
  const std::lock_guard lock(monitor_);
  while (true) {
    work_queued_.wait([&] { return monitor_.stopping || residence_.queued() > 0; });
    if (residence_.queued() == 0) return;
    Move move = residence_.next();
    --idle_workers_;
    if (search_.clear(move)) {
      move.chunk->in_transit = true;
      monitor_.unlocked([&] { tiers_.mover.run(move, slot); });
      move.chunk->in_transit = false;
    }
    ++idle_workers_;

    if (move.out_of_memory && move.target) limits_.note_refusal(*move.target);
    if (!move.error.empty() && !move.out_of_memory) fault_ = move.error, fault_time_ = Clock::now();
    const bool was_freed = move.chunk->owner->freed;
    residence_.finish(move);
    plan();
    if (was_freed || !move.error.empty()) request_plan();
    monitor_.changed.notify_all();
    wake_workers(1);
  }
}

bool MoveEngine::stop() {
  scheduler_wanted_.notify_all();
  work_queued_.notify_all();
  monitor_.changed.notify_all();
  const auto at_rest = [&] { return residence_.moves_under_way() == 0; };
  if (!monitor_.changed.wait_for(options_.patience(), at_rest)) return false;
  monitor_.unlocked([&] { std::ranges::for_each(workers_, &std::thread::join); });
  return true;
}

void MoveEngine::poll_fences(bool is_awaited) {
  if (!monitor_.unlocked([&] { return tiers_.fences.poll(is_awaited); })) return;
  plan_requested_ |= planner_.met_unfinished_work();
  monitor_.changed.notify_all();
}

void MoveEngine::await_background(FunctionRef<bool()> done) {
  request_plan();
  const FenceSet earlier_work = tiers_.fences.everything_issued();
  Instant last_progress = Clock::now();
  for (std::uint64_t progress = 0; options_.moves && !monitor_.stopping && !done();) {
    if (tiers_.fences.failure() != CUDA_SUCCESS) break;
    const std::uint64_t now_done = residence_.moves_done() + earlier_work.progress();
    if (std::exchange(progress, now_done) != now_done) last_progress = Clock::now();
    const bool at_rest = earlier_work.passed() && residence_.moves_under_way() == 0;
    if (since(last_progress) > options_.patience() / (at_rest ? 32 : 1)) break;
    monitor_.changed.wait_for(10ms);
  }
}

void MoveEngine::await_expulsion(FunctionRef<bool()> done) {
  ++expelling_;
  await_background(done);
  --expelling_;
  update_pressure();
}

bool MoveEngine::give_way(Bytes size) {
  Account& account = tiers_.device_account;
  const Bytes before = account.used();
  if (!options_.moves || size > account.charged()) return false;
  account.set_limit(excess(before, size + kGranule));
  await_background([&] {
    limits_.hold_device_limit();
    return account.overdraft() == 0;
  });
  return account.used() < before;
}

void MoveEngine::shed_frames(bool all_spare) {
  for (const Tier tier : {Tier::kDevice, Tier::kHost}) {
    FramePool& pool = residence_.pool(tier);
    const Bytes keep = tier == Tier::kHost ? limits_.host_spare() : 0;
    const Bytes shortfall = pool.shortfall();
    if (tier == Tier::kHost && shortfall > 0) {
      residence_.drop_shadows(excess(shortfall + keep, pool.cached()));
    }
    std::vector<FramePtr> frames = pool.shed(all_spare ? pool.cached() : shortfall, keep);
    if (frames.empty()) continue;
    Bytes bytes = 0;
    for (const FramePtr& frame : frames) bytes += frame->size();
    residence_.expect_refund(tier, bytes, +1);
    monitor_.unlocked([&] { frames.clear(); });
    residence_.expect_refund(tier, bytes, -1);
    monitor_.changed.notify_all();
  }
}

}  // namespace oversub
