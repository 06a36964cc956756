// The pager's life, and its threads: one scheduler, and the workers that carry out moves.
#include "gpu/pager/pager.h"

#include <bit>

#include "base/notice.h"
#include "gpu/pager/threads.h"

namespace oversub {
namespace {

// Chunks in flight are lost to the budget, so they are a small share of it, but large enough that
// remapping costs little beside the copy.
Bytes default_chunk_size(Bytes device_capacity, Bytes host_capacity) {
  const Bytes of_device = std::max(device_capacity / 32, std::min(device_capacity / 24, 32 * kMiB));
  const Bytes share = std::min(of_device, host_capacity / 32);
  return std::clamp(std::bit_floor(share), kGranule, 64 * kMiB);
}

}  // namespace

Pager::Pager(const PagerOptions& options)
    : seat_(options.moves ? options.spill_dir : "", [this] { wake(); }),
      spill_(seat_.spill()),
      fences_(gpu_.context()),
      mover_(gpu_, spill_, kMaxMoves),
      options_(options),
      residence_(gpu_, device_account_, Ledger::instance().host, spill_),
      planner_(table_, residence_, forecaster_) {
  // A program without adapters would report the refusal of its allocation as a full GPU.
  if (const std::string problem = gpu_.host_tier_problem(); !problem.empty()) alert(problem);
  count_driver_memory(0);
  Lock lock(mutex_);
  check(refresh_device_limit(lock), "cuMemGetInfo");
  FramePool& host = residence_.pool(Tier::kHost);
  chunk_size_ = options.chunk_size.value_or(
      default_chunk_size(device_limit(), host.capacity() / seat_.pagers()));
  // Two spare frames let any two chunks trade places. They are charged now and allocated on use.
  for (Bytes spare = 0; spare < host_spare(); spare += chunk_size_)
    host.put(host.grow(chunk_size_));
  share_host_tier();
  scheduler_ = start_thread("oversub-pager", gpu_.context(), [this] { schedule(); });
}

Pager::~Pager() {
  table_.for_each_allocation([&](Allocation& each) { freed_.push_back(each.shared_from_this()); });
  for (const auto& allocation : freed_) {
    for (Chunk& chunk : allocation->chunks) {
      if (chunk.mapped) driver().cuMemUnmap(chunk.address, chunk.size);
      residence_.leave(chunk);
    }
  }
}

void Pager::configure(const PagerOptions& options) {
  Lock lock(mutex_);
  const bool moves = options_.moves;
  options_ = options;
  options_.moves = moves;  // Static memory has no fences to move by.
  refresh_device_limit(lock);
  await_background(lock, [&] {
    return device_account_.overdraft() == 0 && Ledger::instance().host.overdraft() == 0;
  });
}

// Waits for what the planner does unasked, for as long as that is getting anywhere.
void Pager::await_background(Lock& lock, const std::function<bool()>& done) {
  request_plan();
  const FenceSet earlier_work = fences_.everything_issued();
  Instant last_progress = Clock::now();
  for (std::uint64_t progress = 0; options_.moves && !stopping_ && !done();) {
    if (fences_.failure() != CUDA_SUCCESS) break;
    const std::uint64_t now_done = residence_.moves_done() + earlier_work.progress();
    if (std::exchange(progress, now_done) != now_done) last_progress = Clock::now();
    const bool at_rest = earlier_work.passed() && residence_.moves_under_way() == 0;
    if (since(last_progress) > (at_rest ? patience() / 32 : patience())) break;
    changed_.wait_for(lock, 10ms);
  }
}

bool Pager::stop() {
  Lock lock(mutex_);
  if (std::exchange(stopping_, true)) return false;
  seat_.leave();
  scheduler_wanted_.notify_all();
  work_queued_.notify_all();
  changed_.notify_all();
  if (!changed_.wait_for(lock, patience(), [&] { return residence_.moves_under_way() == 0; })) {
    return false;
  }
  lock.unlock();
  scheduler_.join();
  for (std::thread& worker : workers_) worker.join();
  return true;
}

CUresult Pager::refresh_device_limit(Lock& lock) {
  device_limit_read_ = Clock::now();
  residence_.pool(Tier::kHost).set_slack(Ledger::instance().host_slack);
  std::size_t unused = 0, total = 0;
  const Bytes held_before = device_account_.used();
  lock.unlock();
  const CUresult status = [&] {
    const OwnCalls own;  // The hook may tell the program something else.
    const InContext current(gpu_.context());
    return driver().cuMemGetInfo(&unused, &total);
  }();
  lock.lock();
  residence_.pool(Tier::kHost).set_ceiling(seat_.ceiling(gpu_.host_locations()));
  if (status != CUDA_SUCCESS) return status;

  std::optional<Bytes> budget = GpuShare::agreed_budget(total);
  if ((!budget || options_.beside_managed) && options_.device_budget)
    budget = options_.device_budget->of(total);
  std::optional<Bytes> headroom;
  if (budget) headroom = 0;
  if (options_.device_headroom) headroom = options_.device_headroom->of(total);
  const Bytes held = std::min(held_before, device_account_.used());
  is_at_device_budget_ =
      gpu_share_.divide({total, held + unused, headroom, budget.value_or(total)}, load()) && budget;
  forecaster_.set_capacity(std::max(device_limit(), kGranule));
  return status;
}

void Pager::update_pressure() {
  const bool off_device = residence_.bytes_in(Tier::kDevice) < residence_.allocated();
  const bool over_budget = residence_.pool(Tier::kDevice).shortfall() > 0;
  // Cached blocks count: a pool can give one to an operation, which launches at once.
  exceeds_memory_ = allocated_ > room_for_operands();
  spilled_ |= residence_.bytes_in(Tier::kHost) > 0;
  if (options_.moves && off_device) has_left_unmapped_ = true;
  pressured_ = options_.moves && (off_device || over_budget || !demands_.empty() || expelling_ > 0);
  update_calm();
}

void Pager::request_plan() {
  update_pressure();
  if (!std::exchange(plan_requested_, true) && !scheduler_is_polling_)
    scheduler_wanted_.notify_one();
}

// For the program's calls. The lock is held for microseconds, and sleeping on it costs ten times
// that.
Pager::Lock Pager::lock_eagerly() {
  Lock lock(mutex_, std::try_to_lock);
  if (lock) return lock;
  for (const Instant start = Clock::now(); since(start) < 50us;) {
    if (lock.try_lock()) return lock;
  }
  lock.lock();
  return lock;
}

void Pager::plan() {
  update_pressure();
  if (!pressured_ || stopping_) return;
  // A pass looks at every chunk. With very many, it must not take over the lock.
  const Instant start = Clock::now();
  if (start < next_plan_) return request_plan();

  Demand* demand = demands_.empty() ? nullptr : demands_.front();
  if (demand) {
    demand->forget_freed();
    demand->assign(movable_capacity(Tier::kDevice), movable_capacity(Tier::kHost));
  }
  if (seat_.pagers() > 1) share_host_tier();
  planner_.plan({demand, calls_, chunk_size_, host_spare(), options_.prefetch, options_.torture});
  const Duration cost = since(start);
  next_plan_ = cost > 200us ? start + std::min<Duration>(3 * cost, cost + 5ms) : Instant{};

  const int unstaffed = static_cast<int>(residence_.queued()) - idle_workers_;
  for (int hired = 0; hired < unstaffed && workers_.size() < kMaxMoves; ++hired) {
    const int slot = static_cast<int>(workers_.size());
    try {
      workers_.push_back(
          start_thread("oversub-mover", gpu_.context(), [this, slot] { work(slot); }));
    } catch (const std::system_error&) {
      break;  // Those that we have will get to it.
    }
    ++idle_workers_;
  }
}

// Waking a thread is a slow system call, so it is done with the lock released.
void Pager::wake_workers(Lock& lock, std::size_t moves_to_leave) {
  const std::size_t moves = excess(residence_.queued(), moves_to_leave);
  if (moves == 0) return;
  lock.unlock();
  for (std::size_t move = 0; move < moves; ++move) work_queued_.notify_one();
  lock.lock();
}

void Pager::work(int slot) {
  Lock lock(mutex_);
  while (true) {
    work_queued_.wait(lock, [&] { return stopping_ || residence_.queued() > 0; });
    if (residence_.queued() == 0) return;
    Move move = residence_.next();
    --idle_workers_;
    carry_out(lock, move, slot);
    ++idle_workers_;

    // Someone else took GPU memory since the limit was read.
    if (move.out_of_memory && move.target && move.target->tier() == Tier::kDevice) {
      device_account_.set_limit(excess(device_account_.used(), move.target->size()));
      device_limit_read_ = Clock::now();
    }
    if (move.out_of_memory && move.target && move.target->tier() == Tier::kHost) {
      seat_.note_refusal(move.target->size());
      residence_.pool(Tier::kHost).set_ceiling(seat_.ceiling(gpu_.host_locations()));
      share_host_tier();
    }
    if (!move.error.empty() && !move.out_of_memory) fault_ = move.error, fault_time_ = Clock::now();
    const bool was_freed = move.chunk->owner->freed;
    residence_.finish(move);
    plan();
    if (was_freed || !move.error.empty()) request_plan();
    changed_.notify_all();
    wake_workers(lock, 1);
  }
}

void Pager::poll_fences(Lock& lock) {
  lock.unlock();
  const bool advanced = fences_.poll();
  lock.lock();
  if (!advanced) return;
  plan_requested_ |= planner_.met_unfinished_work();
  changed_.notify_all();
}

// Destroys cached frames: those that a budget has no room for, or all but the spares.
void Pager::shed_frames(Lock& lock, bool all_spare) {
  for (const Tier tier : {Tier::kDevice, Tier::kHost}) {
    FramePool& pool = residence_.pool(tier);
    const Bytes keep = tier == Tier::kHost ? host_spare() : 0;
    const Bytes shortfall = pool.shortfall();
    if (tier == Tier::kHost && shortfall > 0) {
      residence_.drop_shadows(excess(shortfall + keep, pool.cached()));
    }
    std::vector<FramePtr> frames = pool.shed(all_spare ? pool.cached() : shortfall, keep);
    if (frames.empty()) continue;
    Bytes bytes = 0;
    for (const FramePtr& frame : frames) bytes += frame->size();
    residence_.expect_refund(tier, bytes, +1);
    lock.unlock();
    frames.clear();
    lock.lock();
    residence_.expect_refund(tier, bytes, -1);
    changed_.notify_all();
  }
}

void Pager::schedule() {
  Lock lock(mutex_);
  Instant planned{};
  Instant last_news{};
  const auto is_watching = [&] { return pressured_ || !freed_.empty(); };
  while (!stopping_) {
    if (gpu_share_.is_out_of_date(load()) || since(device_limit_read_) > 500ms) {
      refresh_device_limit(lock);
    }
    residence_.pool(Tier::kHost).set_slack(Ledger::instance().host_slack);
    share_host_tier();
    update_pressure();
    if (pressured_) watch_for_thrashing();
    if (is_watching()) poll_fences(lock);
    reap(lock);
    shed_frames(lock, false);
    if (Clock::now() >= next_plan_ && (plan_requested_ || since(planned) > 10ms)) {
      if (std::exchange(plan_requested_, false)) last_news = Clock::now();
      plan();
      planned = Clock::now();
      wake_workers(lock, 0);
    }

    // The driver cannot tell us when work ends, so ask, less and less often while nothing happens.
    Duration pause = is_watching() ? 20ms : 250ms;
    if (plan_requested_ || (is_watching() && fences_.outstanding())) {
      pause = plan_requested_ ? 50us : std::clamp<Duration>(since(last_news) / 16, 50us, 2ms);
    }
    scheduler_is_polling_ = pause <= 100us;
    if (!stopping_) scheduler_wanted_.wait_for(lock, pause);
  }
}

}  // namespace oversub
