// Preloaded: the spill file's disk behaves as ZFS does. fallocate only looks at the free space, and
// every write needs new space, even one over old data. The disk has `disk_size` for the file.
#include <dlfcn.h>
#include <fcntl.h>
#include <sys/stat.h>
#include <sys/statvfs.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cerrno>

#include "spill_transfers.h"

#define REAL(name, ...) reinterpret_cast<decltype(&name)>(dlsym(RTLD_NEXT, #name))(__VA_ARGS__)

extern "C" {

std::atomic<long> disk_size = 1L << 40;
std::atomic<int> writes_refused = 0;

static long free_space(int file) {
  struct stat status;
  fstat(file, &status);
  return std::max(disk_size - (status.st_blocks * 512 >> 20 << 20), 0L);
}

int fallocate(int file, int mode, off_t offset, off_t size) {
  if (mode != 0) return REAL(fallocate, file, mode, offset, size);
  return size > free_space(file) ? (errno = ENOSPC, -1) : 0;
}

ssize_t pwrite(int file, const void* bytes, size_t size, off_t offset) {
  if (!is_of_a_chunk(file, size) || long(size) <= free_space(file)) {
    return REAL(pwrite, file, bytes, size, offset);
  }
  ++writes_refused;
  return errno = ENOSPC, -1;
}

int fstatvfs(int file, struct statvfs* disk) noexcept {
  const int result = REAL(fstatvfs, file, disk);
  disk->f_bavail = free_space(file) / disk->f_frsize;
  return result;
}
}
