#include "host/threads/blocking_calls.h"

#include <dlfcn.h>
#include <gnu/libc-version.h>
#include <sys/stat.h>
#include <sys/syscall.h>

#include <algorithm>
#include <cstdio>
#include <cstring>
#include <utility>
#include <vector>

#include "host/arrays/arrays.h"
#include "host/interpose.h"
#include "host/threads/pause.h"

namespace oversub::host {
namespace {

struct Guarded {
  std::string_view name;
  long number = -1;  // of the system call that it makes, where that can be resumed
};

// None has more than six arguments, or any but integers and pointers. The exec calls are here
// because a signal that is pending outlives them.
constexpr Guarded kGuarded[] = {{"write", SYS_write},
                                {"writev", SYS_writev},
                                {"pwritev2"},
                                {"pwritev64v2"},
                                {"send", SYS_sendto},
                                {"sendto", SYS_sendto},
                                {"sendmsg", SYS_sendmsg},
                                {"sendmmsg"},
                                {"sendfile", SYS_sendfile},
                                {"sendfile64", SYS_sendfile},
                                {"splice", SYS_splice},
                                {"copy_file_range"},
                                {"getrandom"},
                                {"readv", SYS_readv},
                                {"__read_chk", SYS_read},
                                {"recv", SYS_recvfrom},
                                {"recvfrom", SYS_recvfrom},
                                {"recvmsg", SYS_recvmsg},
                                {"recvmmsg"},
                                {"__recv_chk", SYS_recvfrom},
                                {"__recvfrom_chk", SYS_recvfrom},
                                {"accept", SYS_accept},
                                {"accept4", SYS_accept4},
                                {"connect", SYS_connect},
                                {"poll", SYS_poll},
                                {"ppoll", SYS_ppoll},
                                {"__poll_chk", SYS_poll},
                                {"__ppoll_chk", SYS_ppoll},
                                {"select", SYS_pselect6},
                                {"pselect", SYS_pselect6},
                                {"epoll_wait", SYS_epoll_wait},
                                {"epoll_pwait", SYS_epoll_pwait},
                                {"epoll_pwait2"},
                                {"sleep", SYS_clock_nanosleep},
                                {"usleep", SYS_clock_nanosleep},
                                {"nanosleep", SYS_clock_nanosleep},
                                {"clock_nanosleep", SYS_clock_nanosleep},
                                {"thrd_sleep", SYS_clock_nanosleep},
                                {"pause", SYS_pause},
                                {"sigsuspend", SYS_rt_sigsuspend},
                                {"sigwaitinfo", SYS_rt_sigtimedwait},
                                {"sigtimedwait", SYS_rt_sigtimedwait},
                                {"sem_timedwait", SYS_futex},
                                {"sem_clockwait", SYS_futex},
                                {"msgrcv", SYS_msgrcv},
                                {"msgsnd", SYS_msgsnd},
                                {"semop", SYS_semtimedop},
                                {"semtimedop", SYS_semtimedop},
                                {"execve"},
                                {"execv"},
                                {"execvp"},
                                {"execvpe"},
                                {"fexecve"}};

using AnyCall = long(long, long, long, long, long, long);
constinit AnyCall* g_originals[std::size(kGuarded)];
constinit long g_numbers[std::size(kGuarded)];

// -1 if another library has a wrapper of its own, which may make any call.
long system_call_of(const Guarded& function) {
  Dl_info library;
  if (!dladdr(dlsym(RTLD_DEFAULT, function.name.data()), &library) ||
      !std::ranges::any_of(std::array{"/libc.so.6", "/libpthread.so.0"}, [&](auto name) {
        return std::string_view(library.dli_fname).ends_with(name);
      })) {
    return -1;
  }
  const auto is_before = [](const char* release) {
    return strverscmp(gnu_get_libc_version(), release) < 0;
  };
  if (function.name == "select" && is_before("2.33")) return SYS_select;
  if (function.name == "semop" && is_before("2.31")) return SYS_semop;
  const bool is_plain_sleep =
      function.name.ends_with("sleep") && function.name != "clock_nanosleep";
  return is_plain_sleep && is_before("2.31") ? SYS_nanosleep : function.number;
}

template <std::size_t kIndex>
long guarded(long a, long b, long c, long d, long e, long f) {
  const BlockingCall call(g_numbers[kIndex]);
  return g_originals[kIndex](a, b, c, d, e, f);
}

constexpr std::size_t kReadPiece = 4 << 20;

constinit long g_number_of_read = -1;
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
    wait_while_threads_are_signalled();
    const ssize_t count = read_at(static_cast<char*>(buffer) + done, piece, done);
    if (count < 0) return done ? static_cast<ssize_t>(done) : count;
    done += count;
    if (static_cast<std::size_t>(count) < piece) break;
  }
  return done;
}

ssize_t split_read(int fd, void* buffer, std::size_t size) {
  if (!should_split(fd, size)) return BlockingCall(g_number_of_read), g_read(fd, buffer, size);
  return read_in_pieces(buffer, size, [&](char* to, std::size_t piece, std::size_t) {
    return g_read(fd, to, piece);
  });
}

ssize_t split_pread(int fd, void* buffer, std::size_t size, off64_t offset) {
  wait_while_threads_are_signalled();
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

BlockingCall::BlockingCall(long number) {
  wait_while_threads_are_signalled();
  outer_ = exchange_wrapped_call({Clock::now(), number, this});
}

void interpose_blocking_calls() {
  std::vector<Interposition> functions{{"read", split_read, g_read},
                                       {"pread", split_pread, g_pread},
                                       {"pread64", split_pread, g_pread},
                                       {"fread", split_fread, g_fread}};
  [&]<std::size_t... kIndex>(std::index_sequence<kIndex...>) {
    (functions.emplace_back(kGuarded[kIndex].name.data(), guarded<kIndex>, g_originals[kIndex]),
     ...);
  }(std::make_index_sequence<std::size(kGuarded)>());
  std::ranges::transform(kGuarded, g_numbers, system_call_of);
  g_number_of_read = system_call_of({"read", SYS_read});
  interpose(functions);
}

}  // namespace oversub::host
