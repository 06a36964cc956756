// Preloaded: makes the calls on spill files fail in the way that `disk_fault` says.
#include <dlfcn.h>
#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cerrno>

enum Fault { kNone, kFull, kWriteBackFails, kWriteFails, kShortWrites, kSlow, kStallsOnce };

extern "C" {

volatile int disk_fault = kNone;

#define REAL(name) reinterpret_cast<decltype(&name)>(real_##name)
static void* const real_fallocate = dlsym(RTLD_NEXT, "fallocate");
static void* const real_sync_file_range = dlsym(RTLD_NEXT, "sync_file_range");
static void* const real_msync = dlsym(RTLD_NEXT, "msync");
static void* const real_pwrite = dlsym(RTLD_NEXT, "pwrite");

static int fail(int error) {
  errno = error;
  return -1;
}

int fallocate(int fd, int mode, off_t offset, off_t size) {
  return disk_fault == kFull && mode == 0 ? fail(ENOSPC) : REAL(fallocate)(fd, mode, offset, size);
}

int sync_file_range(int fd, off64_t offset, off64_t size, unsigned flags) {
  if (disk_fault == kSlow && (flags & SYNC_FILE_RANGE_WAIT_AFTER)) usleep(20'000);
  return disk_fault == kWriteBackFails ? fail(EIO) : REAL(sync_file_range)(fd, offset, size, flags);
}

int msync(void* start, size_t size, int flags) {
  return disk_fault == kWriteBackFails ? fail(EIO) : REAL(msync)(start, size, flags);
}

ssize_t pwrite(int fd, const void* bytes, size_t size, off_t offset) {
  if (disk_fault == kWriteFails) return fail(EIO);
  if (disk_fault == kStallsOnce) {
    disk_fault = kNone;
    usleep(1'000'000);
  }
  if (disk_fault == kShortWrites && size > 100'003) size = 100'003;
  return REAL(pwrite)(fd, bytes, size, offset);
}
}
