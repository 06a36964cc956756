#include "host/arrays/evictor.h"

#include <thread>

#include "base/own_threads.h"
#include "host/arrays/arrays.h"
#include "host/arrays/disk_traffic.h"
#include "host/arrays/file_migrator.h"
#include "host/arrays/file_window.h"
#include "host/arrays/pages.h"
#include "host/arrays/read_ahead.h"
#include "host/arrays/read_sizer.h"
#include "host/arrays/stall_warning.h"
#include "host/arrays/stalls.h"
#include "host/arrays/working_set.h"
#include "host/watchdog/gauge.h"
#include "host/watchdog/turns.h"
#include "host/watchdog/usage_exchange.h"

namespace oversub::host {
namespace {

// A page that the program touches again stays, so one failure means little.
constexpr int kAttemptsToEvict = 32;
// What is newer than this may still be being written, by any of several threads.
constexpr Bytes kMostKeptDirty = 1 * kGiB;

constexpr Duration kLongestWaitForWindow = 1s;

constinit Wakeup g_wakeup;
constinit std::atomic<bool> g_can_evict{false};
constinit std::atomic<bool> g_can_move{false};
constinit std::atomic<std::uint64_t> g_progress{0};

class Evictor {
 public:
  void run() {
    for (;;) {
      const auto ticket = g_wakeup.ticket();
      try {
        if (work()) continue;
      } catch (const std::bad_alloc&) {
        g_can_evict = g_can_move = false;
      }
      g_wakeup.wait(ticket, 1h);
    }
  }

 private:
  // Returns whether to go on at once.
  bool work() {
    const State state = read_state();
    const Plan plan = plan_for(state);
    const bool evicted = state.has_files && is_survey_due(state, plan) && keep_window(state, plan);
    return move_ordinary(state, plan) || evicted;
  }

  static bool comes_quickly(const State& state, const Plan& plan) {
    return state.quick_to_come > plan.lead;
  }

  bool is_survey_due(const State& state, const Plan& plan) const {
    // Most of a cluster is read and never mapped, so the state does not show it.
    const Bytes read = bytes_read_by_process() - read_at_survey_;
    const bool may_be_over = read > plan.lead / 4 && window_.cached() + read > plan.window;
    if (g_can_evict && (state.cached > plan.window || may_be_over || unfinished_)) return true;
    const bool changed =
        state.file_pages != surveyed_file_pages_ || state.other_processes.streaming > 0;
    const int idle_ratio = !changed                     ? 200
                           : sizer_.is_deciding()       ? 3
                           : comes_quickly(state, plan) ? 10
                                                        : 30;
    return since(surveyed_at_) >= idle_ratio * survey_cost_;
  }

  void survey(const State& state, const Plan& plan) {
    const Duration spent = time_on(CLOCK_THREAD_CPUTIME_ID);
    read_at_survey_ = bytes_read_by_process();
    std::vector<Arrival> arrivals = window_.survey(plan);
    set_surveyed(window_.cached(), surveyed_file_pages_ = state.file_pages);
    set_counted_elsewhere(window_.cached_and_counted_here(), window_.size_counted_elsewhere());
    learn_from(arrivals, state, plan);
    surveyed_at_ = Clock::now();
    survey_cost_ = std::min<Clock::duration>(time_on(CLOCK_THREAD_CPUTIME_ID) - spent,
                                             2 * survey_cost_ + 100us);
    if (const auto set = meter_.judge(state)) claim_working_set(set->window, set->time_to_read);
  }

  bool keep_window(const State& before, const Plan& plan_before) {
    survey(before, plan_before);
    // Which reserves are needed may have changed.
    const State state = read_state();
    const Plan plan = plan_for(state);
    const Bytes cached = window_.cached();
    // Arrays that fit in the window need never be written.
    unfinished_ = Arrays::instance().in_files > plan.window &&
                  window_.write_behind(std::min(plan.window * 2 / 3, kMostKeptDirty), plan.lead);
    if (cached <= plan.window) {
      failures_ = 0;
      g_can_evict = true;
      return unfinished_;
    }
    // Scattered pages are slow to survey, and if most must go anyway a few more hardly matter.
    const Bytes more = sizer_.in_random_use() > 2 * plan.window ? plan.window / 8 : 0;
    const Bytes wanted = cached - plan.window + std::min(plan.lead, plan.window) / 4;
    const Bytes written = disk_traffic().written;
    window_.evict(std::min(wanted, plan.streaming) + more);
    // Only a paused program shows whether eviction works, and then the figure falls.
    failures_ = cached == cached_before_ ? failures_ + 1 : 0;
    cached_before_ = cached;
    g_can_evict = failures_ < kAttemptsToEvict;
    const Bytes left = window_.cached() + bytes_read_by_process() - read_at_survey_;
    if (comes_quickly(state, plan) || disk_traffic().written > written || left > plan.window) {
      return unfinished_ = g_can_evict;
    }
    // That was brief, and this spares a survey.
    set_surveyed(left, surveyed_file_pages_ = read_state().file_pages);
    return unfinished_;
  }

  void learn_from(std::vector<Arrival>& arrivals, const State& state, const Plan& plan) {
    const Arrays::Lock lock;
    std::erase_if(arrivals, [](const Arrival& each) { return !each.segment.get(); });
    sizer_.note(arrivals, window_.order(), state, plan);
    Bytes read = 0;
    for (const Arrival& arrival : arrivals) {
      meter_.note(arrival, sizer_);
      note_miss(arrival.segment.region.get(), arrival.segment.get()->address,
                sizer_.weight_of(arrival));
      if (arrival.segment.get()->is_on_disk) read += arrival.bytes;
    }
    note_read(read);
    if (!arrivals.empty()) wake_stall_meter();
  }

  bool move_ordinary(const State& state, const Plan& plan) {
    const Arrays& arrays = Arrays::instance();
    if (state.held <= plan.keep_share) {
      g_can_move = Clock::now() >= next_move_;
      return false;
    }
    const auto start = Clock::now();
    if (start < next_move_ || (arrays.ordinary == 0 && !arrays.any_private)) return false;
    // What moves stays in the cache, so that must be in hand first.
    if (state.cached > plan.window + plan.lead / 2 && g_can_evict) return true;
    g_can_move = migrator_.move(std::min(plan.lead / 2, 64 * kMiB));
    report_immovable(g_can_move ? 0 : state.own_held());
    if (g_can_move) {
      unfinished_ = true;
    } else {
      next_move_ = Clock::now() + std::max<Clock::duration>(5 * (Clock::now() - start), 5ms);
    }
    return g_can_move;
  }

  FileWindow window_;
  ReadSizer sizer_;
  WorkingSetMeter meter_;
  FileMigrator migrator_;
  Bytes surveyed_file_pages_ = 0;
  Bytes read_at_survey_ = 0;
  Bytes cached_before_ = 0;
  Clock::time_point surveyed_at_;
  Clock::duration survey_cost_{};
  Clock::time_point next_move_;
  bool unfinished_ = false;
  int failures_ = 0;
};

}  // namespace

bool start_evictor() {
  page_map::open();
  const bool started = start_read_ahead() && start_stall_meter() &&
                       start_own_thread("oversub-evictor", [] { Evictor().run(); });
  g_can_evict = g_can_move = started;
  return started;
}

void wake_evictor() { g_wakeup.notify(); }

void await_window() {
  for (const Instant start = Clock::now(); g_can_evict && since(start) < kLongestWaitForWindow;) {
    const State state = read_state();
    const Plan plan = plan_for(state);
    if (state.cached <= plan.window + plan.lead) return;
    wake_evictor();
    std::this_thread::sleep_for(500us);
  }
}

EvictorStatus evictor_status() {
  const Arrays& arrays = Arrays::instance();
  return {.can_evict = g_can_evict,
          .can_move = g_can_move && (arrays.ordinary > 0 || arrays.any_private),
          .progress =
              Ledger::instance().evictor_at_disk.is_running() ? ++g_progress : g_progress.load()};
}

DiskWork::DiskWork() { Ledger::instance().evictor_at_disk.start(); }

DiskWork::~DiskWork() {
  Ledger::instance().evictor_at_disk.stop();
  ++g_progress;
}

}  // namespace oversub::host
