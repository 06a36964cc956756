#pragma once

#include <sys/types.h>

#include <array>
#include <optional>

#include "base/clock.h"
#include "base/function_ref.h"
#include "host/threads/interrupted_call.h"

// What Linux tells of the program's threads. Nothing here allocates.
namespace oversub::host {

// False if the list may be incomplete.
bool for_each_program_thread(FunctionRef<void(pid_t)> visit);

// A process ends with its last thread, and ours must not keep it alive. That is how a child ends
// that was forked from a thread.
bool program_has_no_threads();

struct ThreadStatus {
  char state = 'X';  // as in proc(5); 'X' if it has gone
  bool blocks_pause = false;
  bool has_pause_pending = false;
  bool is_kernel_worker = false;  // io_uring's, which never runs the program's code

  bool is_gone() const { return state == 'X' || state == 'Z'; }
  bool is_busy() const { return state == 'R' || state == 'D'; }
};

ThreadStatus status_of(pid_t thread);

// Each is 0 for a thread that has gone.
std::uint64_t page_faults_of(pid_t thread);
Duration user_time_of(pid_t thread);

struct ThreadTimes {
  char state = 'X';
  std::uint64_t minor_faults = 0, major_faults = 0;
  Duration running{};
  Duration in_kernel{};  // The part of that, in ticks of the scheduler.
  Duration queued{};     // For a processor.
};

ThreadTimes times_of(pid_t thread);

struct Blocked {
  SystemCall call;  // number -1 in a page fault, or if Linux does not say
  std::uint64_t fingerprint;
};

// Nothing if the thread is running.
std::optional<Blocked> blocked_in(pid_t thread);

// Timers that send a thread the pause signal for each millisecond of its own processor time. From
// Linux 5.10 such a signal is raised as the thread returns to user mode, and cuts no call short.
class CpuTimers {
 public:
  bool has(pid_t thread) const;
  bool is_full() const { return count_ == timers_.size(); }
  // When full, it replaces another thread's.
  void add(pid_t thread);
  void remove_those_of_dead_threads();
  void clear();
  // A forked child has none of its parent's.
  void forget() { count_ = 0; }

 private:
  struct Timer {
    pid_t thread;
    int id;
  };

  std::array<Timer, 1024> timers_{};
  std::size_t count_ = 0;
  std::size_t replaced_ = 0;
};

}  // namespace oversub::host
