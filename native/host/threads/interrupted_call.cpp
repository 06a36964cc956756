#include "host/threads/interrupted_call.h"

#include <linux/futex.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <unistd.h>

#include <algorithm>
#include <bit>
#include <cerrno>
#include <csignal>
#include <span>
#include <utility>

#include "base/fast_thread_local.h"
#include "host/threads/signals.h"

// A system call whose address a handler can recognise. It returns -errno.
extern "C" [[gnu::visibility("hidden")]] long oversub_resumed_call(long number, const long*);
extern "C" [[gnu::visibility("hidden")]] const char oversub_resumed_call_returns[];
asm(R"(
  .pushsection .text
  .globl oversub_resumed_call, oversub_resumed_call_returns
  .hidden oversub_resumed_call, oversub_resumed_call_returns
oversub_resumed_call:
  .cfi_startproc
  mov %rdi, %rax
  mov (%rsi), %rdi
  mov 16(%rsi), %rdx
  mov 24(%rsi), %r10
  mov 32(%rsi), %r8
  mov 40(%rsi), %r9
  mov 8(%rsi), %rsi
  syscall
oversub_resumed_call_returns:
  ret
  .cfi_endproc
  .popsection
)");

namespace oversub::host {
namespace {

constexpr long kEpollPwait2 = 441, kIoUringEnter = 426, kClone3 = 435;
constexpr long kSyscallInstructionSize = 2;
// Less than a signal's frame.
constexpr std::uintptr_t kDeepestWrappedCall = 768;

OVERSUB_FAST_THREAD_LOCAL WrappedCall t_wrapped{};
OVERSUB_FAST_THREAD_LOCAL volatile bool t_resumed_call_was_cut = false;

std::array<long, 6> arguments_in(const ucontext_t& context) {
  const auto& r = context.uc_mcontext.gregs;
  return {r[REG_RDI], r[REG_RSI], r[REG_RDX], r[REG_R10], r[REG_R8], r[REG_R9]};
}

// Linux's io_uring_getevents_arg and the flags of io_uring_enter, which older headers lack.
struct RingWait {
  const sigset_t* mask;
  std::uint32_t mask_size, batching_time;
  const timespec* timeout;
};
constexpr long kRingWaits = 1, kRingExtended = 8, kRingAbsoluteTime = 32, kRingRegisteredWait = 64;

RingWait ring_wait_of(const SystemCall& call) {
  const auto& a = call.arguments;
  if (!(a[3] & kRingWaits) || !a[4]) return {};
  if (a[3] & kRingExtended) return *reinterpret_cast<const RingWait*>(a[4]);
  return {.mask = reinterpret_cast<const sigset_t*>(a[4])};
}

// Such a call blocks signals of its own choosing while it waits.
bool has_own_mask(const SystemCall& call) {
  const auto& a = call.arguments;
  switch (call.number) {
    case SYS_rt_sigsuspend:
      return true;
    case SYS_ppoll:
      return a[3];
    case SYS_epoll_pwait:
    case kEpollPwait2:
      return a[4];
    case SYS_pselect6:
      return a[5] && *reinterpret_cast<const long*>(a[5]);
    case kIoUringEnter:
      return ring_wait_of(call).mask;
    default:
      return false;
  }
}

// No signal ends these, and their callers would take EINTR for something else.
bool is_always_restarted(const SystemCall& call) {
  constexpr long kLockPi2 = 13;
  constexpr long kCalls[] = {SYS_fork, SYS_vfork, SYS_clone, kClone3, SYS_execve, SYS_execveat};
  const long command = call.arguments[1] & FUTEX_CMD_MASK;
  if (call.number != SYS_futex) return std::ranges::count(kCalls, call.number) > 0;
  return command == FUTEX_LOCK_PI || command == kLockPi2 || command == FUTEX_WAIT_REQUEUE_PI;
}

// A timeout that counts from the call. Those of select and ppoll are kept current by the kernel.
class Timeout {
 public:
  Timeout(const SystemCall& call, Instant began) {
    const auto& a = call.arguments;
    switch (call.number) {
      case SYS_poll:
        in_milliseconds(call, 2, began);
        break;
      case SYS_epoll_wait:
      case SYS_epoll_pwait:
        in_milliseconds(call, 3, began);
        break;
      case SYS_nanosleep:
        of_sleep(call, 0, began);
        break;
      case SYS_clock_nanosleep:
        if (!(a[1] & TIMER_ABSTIME) && a[0] >= 0 && a[0] != CLOCK_PROCESS_CPUTIME_ID) {
          of_sleep(call, 2, began);
        }
        break;
      case SYS_rt_sigtimedwait:
        in_timespec(call, 2, began);
        break;
      case SYS_futex:
        if ((a[1] & FUTEX_CMD_MASK) == FUTEX_WAIT) in_timespec(call, 3, began);
        break;
      case SYS_semtimedop:
      case kEpollPwait2:
        in_timespec(call, 3, began);
        break;
      case SYS_io_getevents:
        in_timespec(call, 4, began);
        break;
      case kIoUringEnter:
        ring_wait_ = ring_wait_of(call);
        if (!(a[3] & kRingAbsoluteTime)) count_from(began, ring_wait_.timeout, 4);
        break;
    }
  }

  void put_what_is_left(SystemCall& call) {
    if (argument_ < 0) return;
    const auto left = std::max<Duration>(deadline_ - Clock::now(), 0s);
    left_ = {left / 1s, (left % 1s) / 1ns};
    call.arguments[argument_] = is_timespec_
                                    ? reinterpret_cast<long>(&left_)
                                    : std::chrono::ceil<std::chrono::milliseconds>(left).count();
    if (call.number != kIoUringEnter) return;
    ring_wait_.timeout = &left_;
    call.arguments[argument_] = reinterpret_cast<long>(&ring_wait_);
  }

 private:
  void in_milliseconds(const SystemCall& call, int argument, Instant began) {
    const auto milliseconds = static_cast<int>(call.arguments[argument]);
    if (milliseconds < 0) return;
    argument_ = argument;
    deadline_ = began + std::chrono::milliseconds(milliseconds);
  }

  void count_from(Instant start, const timespec* span, int argument) {
    // A longer one would overflow, and is as good as none.
    if (!span || span->tv_sec > 1'000'000'000) return;
    argument_ = argument;
    is_timespec_ = true;
    deadline_ =
        start + std::chrono::seconds(span->tv_sec) + std::chrono::nanoseconds(span->tv_nsec);
  }

  void in_timespec(const SystemCall& call, int argument, Instant began) {
    count_from(began, reinterpret_cast<const timespec*>(call.arguments[argument]), argument);
  }

  // The kernel has written what is left, if it was asked to, and perhaps over the request.
  void of_sleep(const SystemCall& call, int argument, Instant began) {
    const auto* left = reinterpret_cast<const timespec*>(call.arguments[argument + 1]);
    left ? count_from(Clock::now(), left, argument) : in_timespec(call, argument, began);
  }

  int argument_ = -1;
  bool is_timespec_ = false;
  Instant deadline_;
  timespec left_{};
  RingWait ring_wait_{};
};

bool waits_for_all(long socket, long flags) {
  int type = 0;
  socklen_t size = sizeof type;
  return (flags & MSG_WAITALL) && !getsockopt(socket, SOL_SOCKET, SO_TYPE, &type, &size) &&
         type == SOCK_STREAM;
}

// A call for the rest of the buffer that `done` bytes have reached.
std::optional<SystemCall> for_rest(long number, long file, std::span<const iovec> buffers,
                                   std::size_t done, long flags) {
  for (const iovec& buffer : buffers) {
    if (done < buffer.iov_len) {
      const long start = reinterpret_cast<long>(buffer.iov_base) + done;
      return SystemCall{number, {file, start, static_cast<long>(buffer.iov_len - done), flags}};
    }
    done -= buffer.iov_len;
  }
  return std::nullopt;
}

// What a call that has returned `done` would still have waited for, if anything.
std::optional<SystemCall> rest_of(const SystemCall& call, long done) {
  const auto& a = call.arguments;
  const iovec one{reinterpret_cast<void*>(a[1]), static_cast<std::size_t>(a[2])};
  const auto of_message = [&] {
    const auto* message = reinterpret_cast<const msghdr*>(a[1]);
    return std::span<const iovec>(message->msg_iov, message->msg_iovlen);
  };
  switch (call.number) {
    case SYS_write:
      return for_rest(SYS_write, a[0], {&one, 1}, done, 0);
    case SYS_writev:
      return for_rest(SYS_write, a[0], {reinterpret_cast<iovec*>(a[1]), one.iov_len}, done, 0);
    case SYS_sendto:
      return for_rest(SYS_sendto, a[0], {&one, 1}, done, a[3] & ~MSG_FASTOPEN);
    case SYS_sendmsg:
      return for_rest(SYS_sendto, a[0], of_message(), done, a[2] & ~MSG_FASTOPEN);
    case SYS_recvfrom:
      if (!waits_for_all(a[0], a[3])) return std::nullopt;
      return for_rest(SYS_recvfrom, a[0], {&one, 1}, done, a[3]);
    case SYS_recvmsg:
      if (!waits_for_all(a[0], a[2])) return std::nullopt;
      return for_rest(SYS_recvfrom, a[0], of_message(), done, a[2]);
    case SYS_sendfile:
      if (done >= a[3]) return std::nullopt;
      return SystemCall{SYS_sendfile, {a[0], a[1], a[2], a[3] - done}};
    case SYS_io_getevents:
      if (done >= a[1]) return std::nullopt;
      return SystemCall{SYS_io_getevents, {a[0], a[1] - done, a[2] - done, a[3] + 32 * done, a[4]}};
    case kIoUringEnter:
      // It returns what it has submitted, even if its wait was cut short.
      if (done != static_cast<unsigned>(a[1])) return std::nullopt;
      return SystemCall{kIoUringEnter, {a[0], 0, a[2], a[3], a[4], a[5]}};
    default:
      return std::nullopt;
  }
}

// With any completion at hand, an interrupted io_uring_enter reports success.
bool may_mean_interrupted(const SystemCall& call, long result) {
  return result == -EINTR || (result == 0 && call.number == kIoUringEnter && rest_of(call, 0));
}

}  // namespace

bool SystemCall::can_be_resumed() const {
  switch (number) {
    case SYS_recvfrom:
      return (~arguments[3] & (MSG_WAITALL | MSG_PEEK)) != 0;
    case SYS_recvmsg:
      return (~arguments[2] & (MSG_WAITALL | MSG_PEEK)) != 0;
    case kIoUringEnter:
      return !(arguments[3] & kRingRegisteredWait);
    case SYS_close:
    case SYS_execve:
    case SYS_execveat:
    case SYS_sendmmsg:
    case SYS_recvmmsg:
    case SYS_pwritev2:
      return false;
    default:
      return true;
  }
}

std::uint64_t fingerprint(const std::array<long, 6>& arguments, long stack, long instruction) {
  std::uint64_t hash = 0;
  const auto add = [&](long word) { hash = std::rotl((hash ^ word) * 0x9e3779b97f4a7c15, 29); };
  std::ranges::for_each(arguments, add);
  add(stack);
  add(instruction);
  return hash;
}

std::uint64_t fingerprint(const ucontext_t& context) {
  const auto& registers = context.uc_mcontext.gregs;
  return fingerprint(arguments_in(context), registers[REG_RSP], registers[REG_RIP]);
}

WrappedCall exchange_wrapped_call(const WrappedCall& call) {
  return std::exchange(t_wrapped, call);
}

// The `syscall` instruction leaves the address after it in RCX. The kernel steps back onto it when
// it means to make the call again by itself.
InterruptedCall::InterruptedCall(ucontext_t& context, std::optional<long> number)
    : context_(context), began_(Clock::now()) {
  const auto& registers = context.uc_mcontext.gregs;
  // After a stop, a call goes on under this number.
  if (number == SYS_restart_syscall) number.reset();
  // Any deeper, and it is a handler of the program's that is running.
  if (reinterpret_cast<std::uintptr_t>(t_wrapped.frame) - registers[REG_RSP] <
      kDeepestWrappedCall) {
    began_ = t_wrapped.began;
    if (!number && t_wrapped.number >= 0) number = t_wrapped.number;
  }
  const long at = registers[REG_RIP], result = registers[REG_RAX];
  is_rewound_ = registers[REG_RCX] == at + kSyscallInstructionSize &&
                *reinterpret_cast<const std::uint16_t*>(at) == 0x050f;
  is_resumed_call_ = at == reinterpret_cast<long>(oversub_resumed_call_returns);
  if (!number || is_resumed_call_ || registers[REG_RCX] != at) return;
  const SystemCall call{*number, arguments_in(context)};
  if (call.can_be_resumed() &&
      (may_mean_interrupted(call, result) || (result > 0 && rest_of(call, result)))) {
    number_ = number;
  }
}

void InterruptedCall::take_programs_signal() {
  if (!was_waiting() || (number_ && has_own_mask({*number_, arguments_in(context_)}))) return;
  const long number = context_.uc_mcontext.gregs[REG_RAX];
  if (is_rewound_ && is_always_restarted({number, arguments_in(context_)})) return;
  sigset_t pending;
  sigpending(&pending);
  for (int signal = 1; signal < NSIG && !ends_by_signal_; ++signal) {
    struct sigaction action;
    if (sigismember(&pending, signal) != 1 || sigismember(&context_.uc_sigmask, signal) ||
        sigaction(signal, nullptr, &action) != 0 || action.sa_handler == SIG_DFL ||
        action.sa_handler == SIG_IGN || (is_rewound_ && (action.sa_flags & SA_RESTART))) {
      continue;
    }
    ends_by_signal_ = direct_to_this_thread(signal);
  }
}

void InterruptedCall::finish() {
  auto& registers = context_.uc_mcontext.gregs;
  if (ends_by_signal_ && is_rewound_) {
    registers[REG_RIP] += kSyscallInstructionSize;
    registers[REG_RAX] = -EINTR;
  }
  if (ends_by_signal_) return;
  // The handler further down the stack goes on with it.
  if (is_resumed_call_) t_resumed_call_was_cut = true;
  if (number_) registers[REG_RAX] = resume({*number_, arguments_in(context_)}, registers[REG_RAX]);
}

long InterruptedCall::resume(const SystemCall& call, long result) {
  Timeout timeout(call, began_);
  for (long done = std::max(result, 0L);;) {
    auto next = done > 0 ? rest_of(call, done) : call;
    if (!next) return done;
    timeout.put_what_is_left(*next);
    t_resumed_call_was_cut = false;
    if (has_own_mask(*next)) {
      result = oversub_resumed_call(next->number, next->arguments.data());
    } else {
      const SignalMask programs(context_.uc_sigmask);
      result = oversub_resumed_call(next->number, next->arguments.data());
    }
    const bool was_cut = t_resumed_call_was_cut;
    t_resumed_call_was_cut = false;
    if (was_cut && may_mean_interrupted(*next, result)) continue;
    if (result <= 0) return done > 0 ? done : result;
    done += result;
    const bool filled_a_buffer = next->number != call.number && result == next->arguments[2];
    if (!was_cut && !filled_a_buffer) return done;
  }
}

}  // namespace oversub::host
