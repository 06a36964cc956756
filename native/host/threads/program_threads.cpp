#include "host/threads/program_threads.h"

#include <algorithm>
#include <span>
#include <utility>

#include "base/directory.h"
#include "base/exemption.h"
#include "base/message.h"
#include "base/proc_file.h"
#include "host/threads/signals.h"

namespace oversub::host {
namespace {

template <class Visit>
bool for_each_line_of_thread(pid_t thread, const char* file, Visit visit) {
  return for_each_line(Message("/proc/self/task/%d/%s", thread, file).c_str(), visit);
}

// The kernel's CPUCLOCK_PROF and CPUCLOCK_VIRT, in the two bits that say what a clock counts.
constexpr int kAllTicks = 0, kUserTicks = 1;

Duration ticks_of(pid_t thread, int kind) { return time_on((cpu_clock_of(thread) & ~3) | kind); }

struct Stat {
  char state = 'X';
  std::uint64_t minor_faults = 0, major_faults = 0;
};

Stat stat_of(pid_t thread) {
  constexpr int kState = 3, kMinorFaults = 10, kMajorFaults = 12;
  Stat stat;
  for_each_line_of_thread(thread, "stat", [&](std::string_view line) {
    // The second field is a name, which may hold anything.
    std::size_t at = line.rfind(')');
    for (int field = kState; field <= kMajorFaults && at != line.npos; ++field) {
      if ((at = line.find(' ', at + 1)) >= line.size() - 1) return;
      const auto number = number_after("", line.substr(at)).value_or(0);
      if (field == kState) stat.state = line[at + 1];
      if (field == kMinorFaults) stat.minor_faults = number;
      if (field == kMajorFaults) stat.major_faults = number;
    }
  });
  return stat;
}

}  // namespace

bool for_each_program_thread(FunctionRef<void(pid_t)> visit) {
  return for_each_number_in("/proc/self/task", [&](pid_t thread, int) {
    if (!is_own_thread(thread)) visit(thread);
  });
}

bool program_has_no_threads() {
  if (status_of(getpid()).state != 'Z') return false;
  bool any = false;
  const auto look = [&](pid_t thread) {
    any |= thread != getpid() && !is_background_thread(thread);
  };
  // Twice, since a listing can skip a thread while another one exits.
  return for_each_program_thread(look) && for_each_program_thread(look) && !any;
}

ThreadStatus status_of(pid_t thread) {
  ThreadStatus status;
  const auto has_pause = [](std::uint64_t set) { return (set >> (kPauseSignal - 1) & 1) != 0; };
  const bool read = for_each_line_of_thread(thread, "status", [&](std::string_view line) {
    if (line.starts_with("State:\t")) status.state = line[7];
    if (const auto set = number_after("SigPnd:", line, 16))
      status.has_pause_pending = has_pause(*set);
    if (const auto set = number_after("SigBlk:", line, 16)) status.blocks_pause = has_pause(*set);
    status.is_kernel_worker |= line.starts_with("Name:\tiou-");
  });
  if (!read && errno != ENOENT && errno != ESRCH) status.state = 'R';
  status.is_kernel_worker &= status.blocks_pause;
  return status;
}

std::uint64_t page_faults_of(pid_t thread) {
  const Stat stat = stat_of(thread);
  return stat.minor_faults + stat.major_faults;
}

Duration user_time_of(pid_t thread) { return ticks_of(thread, kUserTicks); }

ThreadTimes times_of(pid_t thread) {
  const Stat stat = stat_of(thread);
  const Duration in_user_code = user_time_of(thread);
  ThreadTimes times{stat.state, stat.minor_faults, stat.major_faults, time_on(cpu_clock_of(thread)),
                    ticks_of(thread, kAllTicks) - in_user_code};
  for_each_line_of_thread(thread, "schedstat", [&](std::string_view line) {
    line.remove_prefix(std::min(line.find(' '), line.size()));
    times.queued = std::chrono::nanoseconds(number_after("", line).value_or(0));
  });
  return times;
}

std::optional<Blocked> blocked_in(pid_t thread) {
  std::optional<Blocked> blocked;
  const bool read = for_each_line_of_thread(thread, "syscall", [&](std::string_view line) {
    if (line.starts_with("-1 ")) blocked = {{-1, {}}, {}};
    const auto number = number_after("", line);
    if (!number) return;
    const auto next = [&] {
      line.remove_prefix(std::min(line.find(" 0x") + 3, line.size()));
      return static_cast<long>(number_after("", line, 16).value_or(0));
    };
    SystemCall call{static_cast<long>(*number), {}};
    std::ranges::generate(call.arguments, next);
    const long stack = next();
    blocked = {call, fingerprint(call.arguments, stack, next())};
  });
  // After a change of user only root may read that. The wrappers still know their own calls.
  if (!read) blocked = {{-1, {}}, {}};
  return blocked;
}

bool CpuTimers::has(pid_t thread) const {
  return std::ranges::count(std::span(timers_).first(count_), thread, &Timer::thread) > 0;
}

// System calls, because glibc's timer_create allocates and needs a pthread_t for a thread's clock.
void CpuTimers::add(pid_t thread) {
  if (has(thread)) return;
  sigevent event{.sigev_signo = kPauseSignal, .sigev_notify = SIGEV_THREAD_ID};
  event._sigev_un._tid = thread;
  int id;
  if (syscall(SYS_timer_create, cpu_clock_of(thread), &event, &id) != 0) return;
  // The first is due at the thread's next tick.
  constexpr itimerspec schedule{.it_interval = {0, 1'000'000}, .it_value = {0, 1}};
  syscall(SYS_timer_settime, id, 0, &schedule, nullptr);
  if (!is_full()) return void(timers_[count_++] = {thread, id});
  syscall(SYS_timer_delete, std::exchange(timers_[replaced_++ % count_], {thread, id}).id);
}

void CpuTimers::remove_those_of_dead_threads() {
  for (std::size_t i = count_; i-- > 0;) {
    if (syscall(SYS_tgkill, getpid(), timers_[i].thread, 0) == 0) continue;
    syscall(SYS_timer_delete, timers_[i].id);
    timers_[i] = timers_[--count_];
  }
}

void CpuTimers::clear() {
  while (count_ > 0) syscall(SYS_timer_delete, timers_[--count_].id);
}

}  // namespace oversub::host
