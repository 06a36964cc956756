#include "base/own_threads.h"

#include <dlfcn.h>
#include <fcntl.h>
#include <pthread.h>
#include <sched.h>
#include <sys/resource.h>

#include <algorithm>
#include <climits>
#include <csignal>
#include <cstdio>

#include "base/directory.h"
#include "base/own_memory.h"
#include "base/signals_blocked.h"
#include "base/soft_limit.h"
#include "base/task_queue.h"

namespace oversub {
namespace {

// Linux 5.9.
constexpr long kCloseRange = 436;
constexpr unsigned kCloseRangeUnshare = 2;

// The libraries' thread-local variables come on top of this.
constexpr std::size_t kStackSize = 512 << 10;

constinit TaskQueue g_own_tasks, g_program_tasks;
// The process that has begun to start the two threads that serve those, and that has finished.
constinit std::atomic<pid_t> g_starting_in{0}, g_started_in{0};
constinit std::atomic<bool> g_has_own_files{false};
constinit std::atomic<pid_t> g_owner_of_files{0};
constinit std::span<const int> g_kept;
[[gnu::tls_model("initial-exec")]] constinit thread_local bool t_has_own_files = false;

const auto shims_use_own_heap =
    reinterpret_cast<void (*)()>(dlsym(RTLD_DEFAULT, "oversub_use_own_heap"));
const auto least_stack = reinterpret_cast<std::size_t (*)(const pthread_attr_t*)>(
    dlsym(RTLD_DEFAULT, "__pthread_get_minstack"));

struct Start {
  const char* name;
  void (*run)();
  bool has_own_files = t_has_own_files;
};

// On a thread with the table that the new one is to share. It allocates nothing on the new thread.
bool start_thread(const char* name, void (*run)()) {
  const Exemption exemption;
  static constinit Start starts[64];
  static constinit std::atomic<unsigned> count{0};
  Start& start = starts[count++ % std::size(starts)] = {name, run};
  const auto begin = [](void* argument) -> void* {
    const Start copy = *static_cast<Start*>(argument);
    use_own_heap();
    t_has_own_files = copy.has_own_files;
    exempt_this_thread();
    pthread_setname_np(pthread_self(), copy.name);
    copy.run();
    return nullptr;
  };
  pthread_attr_t attributes;
  pthread_attr_init(&attributes);
  pthread_attr_setdetachstate(&attributes, PTHREAD_CREATE_DETACHED);
  if (least_stack) pthread_attr_setstacksize(&attributes, least_stack(&attributes) + kStackSize);
  const SignalsBlocked blocked;
  pthread_t thread;
  const int error = pthread_create(&thread, &attributes, begin, &start);
  pthread_attr_destroy(&attributes);
  return error == 0;
}

// Docker allows only the first call, and old kernels have only the second.
bool leave_programs_table() {
  const unsigned from = g_kept.empty() ? 0 : std::ranges::max(g_kept) + 1;
  if (syscall(kCloseRange, from, ~0U, kCloseRangeUnshare) != 0 && unshare(CLONE_FILES) != 0) {
    return false;
  }
  for_each_number_in("/proc/thread-self/fd", [](int descriptor, int listing) {
    if (descriptor != listing && std::ranges::count(g_kept, descriptor) == 0) close(descriptor);
  });
  // What a library writes to standard error here must not land in a file of ours.
  for (int descriptor = 0; descriptor >= 0 && descriptor < STDERR_FILENO;) {
    descriptor = open("/", O_PATH | O_CLOEXEC);
  }
  return true;
}

void serve_own_files() {
  const OwnMemoryOnly own_memory;
  g_owner_of_files = syscall(SYS_gettid);
  prefer_short_turns();
  g_own_tasks.serve();
}

// If they cannot be started, or get no table, tasks run where they are asked for.
void start_servers(std::span<const int> kept = {}) {
  const pid_t self = getpid();
  if (g_started_in == self) return;
  if (g_starting_in.exchange(self) == self) {
    while (g_started_in != self) sched_yield();
    return;
  }
  t_has_own_files = g_has_own_files = false;
  g_own_tasks.clear_after_fork();
  g_program_tasks.clear_after_fork();
  g_kept = kept;
  if (start_thread("oversub-stderr", [] { g_program_tasks.serve(); }) &&
      start_thread("oversub-files", serve_own_files)) {
    g_own_tasks.run([] { g_has_own_files = t_has_own_files = leave_programs_table(); });
  }
  if (g_has_own_files) std::ranges::for_each(kept, close);
  g_started_in = self;
}

}  // namespace

bool start_own_thread(const char* name, void (*run)(), Files files) {
  bool started;
  const auto start = [&] { started = start_thread(name, run); };
  files == Files::kOwn ? with_own_files(start) : with_program_files(start);
  return started;
}

void with_own_files(FunctionRef<void()> task) {
  if (t_has_own_files) return task();
  start_servers();
  g_has_own_files ? g_own_tasks.run(task) : task();
}

void with_program_files(FunctionRef<void()> task) {
  t_has_own_files ? g_program_tasks.run(task) : task();
}

void with_brief_files(FunctionRef<void()> task) {
  this_thread_is_in_background() && g_started_in == getpid() ? with_own_files(task) : task();
}

void take_into_own_files(std::span<const int> descriptors) { start_servers(descriptors); }

OwnLink::OwnLink(int own_descriptor) {
  const long thread = g_has_own_files ? g_owner_of_files.load() : getpid();
  std::snprintf(path_, sizeof path_, "/proc/%d/task/%ld/fd/%d", getpid(), thread, own_descriptor);
}

int renumbered_high(int descriptor) {
  if (descriptor < 0) return descriptor;
  const int least = std::min<rlim_t>(soft_limit(RLIMIT_NOFILE) / 2, 512);
  int high = fcntl(descriptor, F_DUPFD_CLOEXEC, least);
  if (high < 0) high = fcntl(descriptor, F_DUPFD_CLOEXEC, STDERR_FILENO + 1);
  const int error = errno;
  close(descriptor);
  errno = error;
  return high;
}

int open_unnamed_file(const char* folder) {
  int descriptor = open(folder, O_TMPFILE | O_EXCL | O_RDWR | O_CLOEXEC, 0600);
  if (descriptor < 0 && (errno == EOPNOTSUPP || errno == EISDIR)) {
    char path[PATH_MAX];
    std::snprintf(path, sizeof path, "%s/oversub-XXXXXX", folder);
    if ((descriptor = mkostemp(path, O_CLOEXEC)) >= 0) unlink(path);
  }
  return renumbered_high(descriptor);
}

void use_own_heap() {
  if (shims_use_own_heap) shims_use_own_heap();
}

void prefer_short_turns() {
  // struct sched_attr, which glibc declares only from 2.41. Kernels before 6.12 ignore the runtime.
  struct {
    std::uint32_t size = 48, policy = SCHED_OTHER;
    std::uint64_t flags = 0;
    std::int32_t nice = getpriority(PRIO_PROCESS, 0);
    std::uint32_t priority = 0;
    std::uint64_t runtime_ns = 100'000, deadline = 0, period = 0;
  } attributes;
  if (sched_getscheduler(0) == SCHED_OTHER) syscall(SYS_sched_setattr, 0, &attributes, 0);
}

}  // namespace oversub
