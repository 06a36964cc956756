// Preloaded: the clock of a C++ library that was built for glibc before 2.17, as conda's once was.
#include <sys/syscall.h>
#include <unistd.h>

#include <chrono>
#include <ctime>

std::chrono::steady_clock::time_point std::chrono::steady_clock::now() noexcept {
  timespec time;
  syscall(SYS_clock_gettime, CLOCK_MONOTONIC, &time);
  return time_point(seconds(time.tv_sec) + nanoseconds(time.tv_nsec));
}
