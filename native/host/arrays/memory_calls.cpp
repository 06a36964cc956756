#include "host/arrays/memory_calls.h"

#include <linux/sched.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <cerrno>

#include "base/message.h"
#include "base/notice.h"
#include "host/arrays/arrays.h"
#include "host/arrays/async_io.h"
#include "host/arrays/filling.h"
#include "host/arrays/pages.h"
#include "host/fork.h"
#include "host/interpose.h"
#include "host/threads/blocking_calls.h"
#include "host/threads/signals.h"

namespace oversub::host {
namespace {

constexpr int kDontNeedLocked = 24;
constexpr long kClone3 = 435;

using Clone = int(int (*)(void*), void*, int, void*, long, long, long);

int (*g_madvise)(void*, std::size_t, int);
int (*g_mlock)(const void*, std::size_t);
int (*g_mlock2)(const void*, std::size_t, unsigned);
int (*g_mlockall)(int);
pid_t (*g_bare_fork)();
constinit Clone* g_clone;
long (*g_syscall)(long, long, long, long, long, long, long);
int (*g_setuid)(uid_t), (*g_seteuid)(uid_t);
int (*g_setreuid)(uid_t, uid_t);
int (*g_setresuid)(uid_t, uid_t, uid_t);

// Our own threads name no array, and a signal handler may have interrupted the lock's holder.
bool may_lock() { return !this_thread_is_in_background() && !Arrays::Lock::is_held(); }

int fail_with(int error) { return errno = error, -1; }

// The pages of a file come back as they were, where the program counts on zeros.
int discard(char* start, Bytes size, int advice) {
  const int result = g_madvise(start, size, advice), error = errno;
  const bool may_be_for_a_file = advice == MADV_FREE && error == EINVAL;
  if (Arrays::instance().in_files == 0 || !may_lock() || (result != 0 && !may_be_for_a_file)) {
    return result;
  }
  // Only anonymous memory takes this advice. An allocator must not be made to wait for our lock.
  if (g_madvise(start, size, MADV_FREE) == 0) return errno = error, result;
  const Arrays::Lock lock;
  if (!Arrays::instance().is_in_file(start, size)) return errno = error, result;
  const bool is_aligned = reinterpret_cast<uintptr_t>(start) % getpagesize() == 0;
  if (result != 0 && (!is_aligned || has_locked_page(start, size))) return fail_with(error);
  return Arrays::instance().make_zero(start, size) ? 0 : fail_with(EAGAIN);
}

int advise_for_good(char* start, Bytes size, int advice) {
  if (!may_lock()) return g_madvise(start, size, advice);
  const Arrays::Lock lock;
  Arrays& arrays = Arrays::instance();
  int result = g_madvise(start, size, advice);
  const bool is_aligned = reinterpret_cast<uintptr_t>(start) % getpagesize() == 0;
  if (advice == MADV_WIPEONFORK && is_aligned && arrays.is_in_file(start, size)) result = 0;
  if (result == 0) arrays.note_advice(start, size, advice);
  return result;
}

int allow_huge_pages(char* start, Bytes size) {
  const int result = g_madvise(start, size, MADV_HUGEPAGE);
  Arrays& arrays = Arrays::instance();
  if (result == 0 && arrays.untouched_zeros > arrays.untouched_huge && may_lock()) {
    const Arrays::Lock lock;
    arrays.keep_pages_small(start, size);
  }
  return result;
}

int on_madvise(void* address, std::size_t length, int advice) noexcept try {
  char* start = static_cast<char*>(address);
  const Bytes size = round_up(length, getpagesize());
  if (advice == MADV_DONTNEED || advice == MADV_FREE || advice == kDontNeedLocked) {
    return size > 0 ? discard(start, size, advice) : g_madvise(address, length, advice);
  }
  if (advice == MADV_HUGEPAGE) return allow_huge_pages(start, length);
  return Advice::is_lasting(advice) && size > 0 ? advise_for_good(start, size, advice)
                                                : g_madvise(address, length, advice);
} catch (const std::bad_alloc&) {
  return fail_with(EAGAIN);
}

// Locked pages must not reach the disk, and one of them would hold a whole huge page in the cache.
// So the program gets copies of its own.
int lock_in_ram(const void* address, Bytes length, FunctionRef<int()> lock_it) noexcept try {
  if (!may_lock()) return lock_it();
  Arrays& arrays = Arrays::instance();
  const auto at = reinterpret_cast<uintptr_t>(address);
  char* start = reinterpret_cast<char*>(round_down(at, getpagesize()));
  const Bytes size = round_up(at + length, getpagesize()) - reinterpret_cast<uintptr_t>(start);
  std::optional<HostClaim> claim;
  if (!claim_room_to_fill(start, size, claim)) {
    alert(Message("cannot lock %s more in RAM: there is no room in the host budget",
                  format_bytes(bytes_to_fill(start, size)).c_str()));
    return fail_with(ENOMEM);
  }
  if (const Arrays::Lock lock; true) {
    if (!arrays.make_private(start, size)) return fail_with(ENOMEM);
    ++arrays.mlocks_under_way;
  }
  const int result = lock_it();
  --arrays.mlocks_under_way;
  return result;
} catch (const std::bad_alloc&) {
  return fail_with(ENOMEM);
}

int on_mlock(const void* start, std::size_t size) {
  return lock_in_ram(start, size, [&] { return g_mlock(start, size); });
}

int on_mlock2(const void* start, std::size_t size, unsigned flags) {
  return lock_in_ram(start, size, [&] { return g_mlock2(start, size, flags); });
}

int on_mlockall(int flags) {
  // Even for later mappings only, since a fork maps the arrays in files again.
  const bool fills = flags == MCL_CURRENT || flags == (MCL_CURRENT | MCL_FUTURE) ||
                     Arrays::instance().in_files > 0;
  return lock_in_ram(nullptr, fills ? Bytes{1} << 62 : 0, [&] { return g_mlockall(flags); });
}

// With CLONE_FILES there is no table of the child's for its leases.
bool is_fork(std::uint64_t flags) { return !(flags & (CLONE_VM | CLONE_FILES)) && may_lock(); }

pid_t on_bare_fork() {
  return may_lock() ? bare_fork([] { return g_bare_fork(); }) : g_bare_fork();
}

int on_clone(int (*run)(void*), void* stack, int flags, void* argument, long a, long b, long c) {
  if (!run || !is_fork(flags)) return g_clone(run, stack, flags, argument, a, b, c);
  const auto in_child = [&] { return after_bare_fork_in_child(), run(argument); };
  const auto enter = [](void* body) { return (*static_cast<decltype(in_child)*>(body))(); };
  void* body = const_cast<void*>(static_cast<const void*>(&in_child));
  return bare_fork([&] { return g_clone(enter, stack, flags, body, a, b, c); });
}

// Afterwards we may be allowed neither to make a spill file nor to open those that we have.
void prepare_to_become(uid_t user) noexcept try {
  if (geteuid() != 0 || user == 0 || user == static_cast<uid_t>(-1) || !may_lock() ||
      !is_attached_process()) {
    return;
  }
  page_map::open();
  const Arrays::Lock lock;
  Arrays::instance().store.keep_a_file_for(user);
} catch (const std::bad_alloc&) {
}

int on_setuid(uid_t user) { return prepare_to_become(user), g_setuid(user); }
int on_seteuid(uid_t user) { return prepare_to_become(user), g_seteuid(user); }
int on_setreuid(uid_t real, uid_t user) { return prepare_to_become(user), g_setreuid(real, user); }
int on_setresuid(uid_t real, uid_t user, uid_t saved) {
  return prepare_to_become(user), g_setresuid(real, user, saved);
}

long submit_aio(long context, long count, long requests) {
  wait_while_threads_are_signalled();
  note_aio_requests(context, count);
  const long accepted = syscall(SYS_io_submit, context, count, requests);
  note_aio_requests(context, std::max(accepted, 0L) - count);
  return accepted;
}

// A thread that blocked the pause signal could not be held. glibc's own calls leave it out too.
long set_signal_mask(long how, long signals, long before, long size) {
  if (syscall(SYS_rt_sigprocmask, how, signals, before, size) != 0) return -1;
  const std::uint64_t pause = std::uint64_t{1} << (kPauseSignal - 1);
  return signals ? syscall(SYS_rt_sigprocmask, SIG_UNBLOCK, &pause, nullptr, sizeof pause) : 0;
}

long on_syscall(long number, long a, long b, long c, long d, long e, long f) {
  const auto call = [&] { return syscall(number, a, b, c, d, e, f); };
  switch (number) {
    case SYS_gettid:
    case SYS_clock_gettime:  // BlockingCall reads the clock, which older C++ libraries do this way.
      return call();
    case SYS_madvise:
      return on_madvise(reinterpret_cast<void*>(a), b, c);
    case SYS_mlock:
    case SYS_mlock2:
      return lock_in_ram(reinterpret_cast<void*>(a), b, call);
    case SYS_mlockall:
      return on_mlockall(a);
    case SYS_fork:
      return is_fork(0) ? bare_fork(call) : call();
    case SYS_clone:
      return is_fork(a) ? bare_fork(call) : call();
    case kClone3:
      return a && b >= 64 && is_fork(*reinterpret_cast<std::uint64_t*>(a)) ? bare_fork(call)
                                                                           : call();
    case SYS_io_setup:
      if (call() != 0) return -1;
      return note_aio_context(*reinterpret_cast<std::uint64_t*>(b)), 0;
    case SYS_io_destroy:
      return forget_aio_context(a), call();
    case SYS_io_submit:
      return submit_aio(a, b, c);
    case SYS_rt_sigprocmask:
      return set_signal_mask(a, b, c, d);
    default:
      const BlockingCall blocking(number);
      return call();
  }
}

}  // namespace

void interpose_memory_calls() {
  const Interposition functions[] = {
      {"madvise", on_madvise, g_madvise},      {"mlock", on_mlock, g_mlock},
      {"mlock2", on_mlock2, g_mlock2},         {"mlockall", on_mlockall, g_mlockall},
      {"_Fork", on_bare_fork, g_bare_fork},    {"clone", on_clone, g_clone},
      {"syscall", on_syscall, g_syscall},      {"setuid", on_setuid, g_setuid},
      {"seteuid", on_seteuid, g_seteuid},      {"setreuid", on_setreuid, g_setreuid},
      {"setresuid", on_setresuid, g_setresuid}};
  interpose(functions);
}

}  // namespace oversub::host
