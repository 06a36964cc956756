#include "host/blocking_calls.h"

#include <sys/stat.h>

#include <cstdio>
#include <utility>
#include <vector>

#include "host/arrays.h"
#include "host/interpose.h"
#include "host/interrupted_call.h"
#include "host/pause.h"

namespace oversub::host {
namespace {

// None has more than six arguments, or any but integers and pointers. The exec calls are here
// because a signal that is pending outlives them.
constexpr const char* kGuarded[] = {
    "write",          "writev",          "pwritev2",      "pwritev64v2",   "send",
    "sendto",         "sendmsg",         "sendmmsg",      "sendfile",      "sendfile64",
    "splice",         "copy_file_range", "getrandom",     "readv",         "__read_chk",
    "recv",           "recvfrom",        "recvmsg",       "recvmmsg",      "__recv_chk",
    "__recvfrom_chk", "accept",          "accept4",       "connect",       "poll",
    "ppoll",          "__poll_chk",      "__ppoll_chk",   "select",        "pselect",
    "epoll_wait",     "epoll_pwait",     "epoll_pwait2",  "sleep",         "usleep",
    "nanosleep",      "clock_nanosleep", "thrd_sleep",    "pause",         "sigsuspend",
    "sigwaitinfo",    "sigtimedwait",    "sem_timedwait", "sem_clockwait", "msgrcv",
    "msgsnd",         "semop",           "semtimedop",    "execve",        "execv",
    "execvp",         "execvpe",         "fexecve"};

using AnyCall = long(long, long, long, long, long, long);
constinit AnyCall* g_originals[std::size(kGuarded)];

template <std::size_t kIndex>
long guarded(long a, long b, long c, long d, long e, long f) {
  const BlockingCall call;
  return g_originals[kIndex](a, b, c, d, e, f);
}

constexpr std::size_t kReadPiece = 4 << 20;

ssize_t (*g_read)(int, void*, std::size_t);
ssize_t (*g_pread)(int, void*, std::size_t, off64_t);
std::size_t (*g_fread)(void*, std::size_t, std::size_t, FILE*);

// Only an array that may not fit can take more than the budget in one call.
bool is_long(std::size_t size) {
  const Arrays& arrays = Arrays::instance();
  return size > kReadPiece && (arrays.in_files > 0 || arrays.untouched_zeros > 0);
}

bool should_split(int fd, std::size_t size) {
  struct stat file;
  return is_long(size) && fstat(fd, &file) == 0 && S_ISREG(file.st_mode);
}

template <class ReadAt>
ssize_t read_in_pieces(void* buffer, std::size_t size, ReadAt read_at) {
  std::size_t done = 0;
  while (done < size) {
    const std::size_t piece = std::min(size - done, kReadPiece);
    wait_while_world_is_stopped();
    const ssize_t count = read_at(static_cast<char*>(buffer) + done, piece, done);
    if (count < 0) return done ? static_cast<ssize_t>(done) : count;
    done += count;
    if (static_cast<std::size_t>(count) < piece) break;
  }
  return done;
}

ssize_t split_read(int fd, void* buffer, std::size_t size) {
  const BlockingCall call;
  if (!should_split(fd, size)) return g_read(fd, buffer, size);
  return read_in_pieces(buffer, size, [&](char* to, std::size_t piece, std::size_t) {
    return g_read(fd, to, piece);
  });
}

ssize_t split_pread(int fd, void* buffer, std::size_t size, off64_t offset) {
  wait_while_world_is_stopped();
  if (!should_split(fd, size)) return g_pread(fd, buffer, size, offset);
  return read_in_pieces(buffer, size, [&](char* to, std::size_t piece, std::size_t done) {
    return g_pread(fd, to, piece, offset + done);
  });
}

std::size_t split_fread(void* buffer, std::size_t each, std::size_t count, FILE* stream) {
  std::size_t size;
  if (__builtin_mul_overflow(count, each, &size) || !is_long(size)) {
    return g_fread(buffer, each, count, stream);
  }
  const auto read_at = [&](char* to, std::size_t piece, std::size_t) {
    return g_fread(to, 1, piece, stream);
  };
  return read_in_pieces(buffer, size, read_at) / each;
}

}  // namespace

BlockingCall::BlockingCall() {
  wait_while_world_is_stopped();
  set_call_start(Clock::now());
}

BlockingCall::~BlockingCall() { set_call_start({}); }

void interpose_blocking_calls() {
  std::vector<Interposition> functions{{"read", split_read, g_read},
                                       {"pread", split_pread, g_pread},
                                       {"pread64", split_pread, g_pread},
                                       {"fread", split_fread, g_fread}};
  [&]<std::size_t... kIndex>(std::index_sequence<kIndex...>) {
    (functions.emplace_back(kGuarded[kIndex], guarded<kIndex>, g_originals[kIndex]), ...);
  }(std::make_index_sequence<std::size(kGuarded)>());
  interpose(functions);
}

}  // namespace oversub::host
