#pragma once

#include <thread>

#include "base/function_ref.h"
#include "gpu/pager/fast_path.h"
#include "gpu/pager/limits.h"
#include "gpu/pager/planner.h"

namespace oversub {

// Decides when to plan, and has worker threads carry out the moves.
class MoveEngine {
 public:
  MoveEngine(Monitor& monitor, const PagerOptions& options, Tiers& tiers, Chunks& chunks,
             const DemandQueue& demands, Limits& limits, TableSearch& search, FastPath& fast_path)
      : monitor_(monitor),
        options_(options),
        tiers_(tiers),
        chunks_(chunks),
        demands_(demands),
        limits_(limits),
        search_(search),
        fast_path_(fast_path) {}

  // After any change to what is allocated, wanted or allowed. The second has the scheduler plan.
  void update_pressure();
  void request_plan();

  // These release the lock.
  void plan_now();
  void poll_fences(bool is_awaited = true);
  // Waits for what the planner does unasked, for as long as that is getting anywhere.
  void await_background(FunctionRef<bool()> done);
  // The same, for chunks that have been given the hint to leave.
  void await_expulsion(FunctionRef<bool()> done);
  // Makes `size` bytes free on the GPU for the driver. False if none could be.
  bool give_way(Bytes size);
  // Destroys cached frames: those that a budget has no room for, or all but the spares.
  void shed_frames(bool all_spare);
  // The scheduler's turn, and its pause until the next. It may be watching for fences to pass.
  void plan_if_due();
  void pause(bool is_watching);
  // Once the monitor is stopping. False if a move would not finish.
  bool stop();

  int left_to_expel() const { return planner_.left_to_expel(); }
  // What a move has failed with since then, other than want of memory, or "".
  std::string fault_since(Instant then) const { return fault_time_ > then ? fault_ : ""; }
  bool has_spilled() const { return has_spilled_; }

  // These take no lock.
  void wake() { scheduler_wanted_.notify_one(); }
  // Something is off the GPU or waiting, so fences are polled and moves planned.
  bool is_pressured() const { return is_pressured_; }
  Overflow overflow() const { return overflow_; }
  Bytes recent_capacity() const { return recent_capacity_; }
  Bytes recent_live() const { return recent_live_; }
  bool has_left_unmapped() const { return has_left_unmapped_; }

 private:
  void plan();
  void hire_workers();
  void wake_workers(std::size_t moves_to_leave);
  void work(int slot);

  Monitor& monitor_;
  const PagerOptions& options_;
  Tiers& tiers_;
  Chunks& chunks_;
  Residence& residence_ = chunks_.residence;
  const DemandQueue& demands_;
  Limits& limits_;
  TableSearch& search_;
  FastPath& fast_path_;

  std::atomic<bool> is_pressured_{false};
  std::atomic<Overflow> overflow_{Overflow::kNone};
  std::atomic<Bytes> recent_capacity_{0}, recent_live_{0};
  std::atomic<bool> has_left_unmapped_{false};
  bool has_spilled_ = false;
  int expelling_ = 0;

  Planner planner_{chunks_.table, residence_, chunks_.forecaster};
  bool plan_requested_ = false;
  Instant next_plan_{};
  Instant last_scheduled_plan_{};
  Instant last_news_{};
  bool scheduler_is_polling_ = false;
  Monitor::Condition scheduler_wanted_{monitor_};

  std::vector<std::thread> workers_;
  int idle_workers_ = 0;
  Monitor::Condition work_queued_{monitor_};
  std::string fault_;
  Instant fault_time_{};
};

}  // namespace oversub
