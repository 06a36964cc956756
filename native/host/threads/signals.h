#pragma once

#include <sys/types.h>

#include <csignal>
#include <cstdint>

// The signal that holds a thread. It is the one with which glibc carries setuid to every thread, so
// glibc lets no program handle it, block it or wait for it. Hence the bare system calls.
namespace oversub::host {

inline constexpr int kPauseSignal = 33;

// The handler runs with all signals blocked, and gets none of glibc's own.
void handle_pause_signal(void (*handler)(const siginfo_t&, ucontext_t&));

// The handler finds the two values in `si_errno` and `si_ptr`.
void send_pause_signal(pid_t thread, int number, std::uint64_t word);

// Makes a signal that is pending for the process this thread's. False if another has taken it.
bool direct_to_this_thread(int signal);

// Sets this thread's mask, for as long as it lives.
class SignalMask {
 public:
  explicit SignalMask(const sigset_t& blocked) : SignalMask(blocked.__val[0]) {}
  static SignalMask all() { return SignalMask(~std::uint64_t{0}); }
  ~SignalMask();
  SignalMask(const SignalMask&) = delete;

 private:
  explicit SignalMask(std::uint64_t blocked);

  std::uint64_t before_;
};

}  // namespace oversub::host
