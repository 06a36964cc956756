#pragma once

#include <sys/types.h>

#include <chrono>

namespace oversub {

using Clock = std::chrono::steady_clock;
using Duration = Clock::duration;
using Instant = Clock::time_point;
using namespace std::chrono_literals;

inline Duration since(Instant then) { return Clock::now() - then; }
inline double seconds(Duration span) { return std::chrono::duration<double>(span).count(); }

// 0 for the clock of a thread that has gone.
inline Duration time_on(clockid_t clock) {
  timespec time{};
  clock_gettime(clock, &time);
  return std::chrono::seconds(time.tv_sec) + std::chrono::nanoseconds(time.tv_nsec);
}

// The kernel's encoding, for a thread that is known by its number and not its pthread_t.
inline clockid_t cpu_clock_of(pid_t thread) { return (~static_cast<unsigned>(thread) << 3) | 6; }

}  // namespace oversub
