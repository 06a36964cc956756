// Preloaded: makes the calls on the pager's spill file fail in the way that `disk_fault` says.
#include <dlfcn.h>
#include <fcntl.h>
#include <unistd.h>

#include <cerrno>

#include "spill_transfers.h"

enum Fault {
  kNone,
  kFull,
  kWriteFails,
  kWriteTears,
  kWriteIsLost,
  kShortTransfers,
  kInterruptions,
  kNoDirectIo,
  kReadFails,
  kReadCorrupts,
  kReadEndsEarly,
};

#define REAL(name, ...) reinterpret_cast<decltype(&name)>(dlsym(RTLD_NEXT, #name))(__VA_ARGS__)

extern "C" {

int disk_fault = kNone;
int faults_made = 0;

static bool strikes(Fault fault, int file, size_t size) {
  if (!is_of_a_chunk(file, size) || __atomic_load_n(&disk_fault, __ATOMIC_RELAXED) != fault)
    return false;
  __atomic_add_fetch(&faults_made, 1, __ATOMIC_RELAXED);
  return true;
}

static int fail(int error) {
  errno = error;
  return -1;
}

static int refusal(int file, size_t size) {
  thread_local bool interrupted = false;
  if ((interrupted = !interrupted) && strikes(kInterruptions, file, size)) return EINTR;
  return fcntl(file, F_GETFL) & O_DIRECT && strikes(kNoDirectIo, file, size) ? EINVAL : 0;
}

int fallocate(int file, int mode, off_t offset, off_t size) {
  if (mode == 0 && strikes(kFull, file, size)) return fail(ENOSPC);
  return REAL(fallocate, file, mode, offset, size);
}

ssize_t pwrite(int file, const void* bytes, size_t size, off_t offset) {
  if (const int error = refusal(file, size)) return fail(error);
  if (strikes(kWriteFails, file, size)) return fail(EIO);
  if (strikes(kWriteIsLost, file, size)) return size;
  if (strikes(kWriteTears, file, size))
    return REAL(pwrite, file, bytes, size / 2, offset), fail(ENOSPC);
  return REAL(pwrite, file, bytes, strikes(kShortTransfers, file, size) ? size / 3 + 3 : size,
              offset);
}

ssize_t pread(int file, void* bytes, size_t size, off_t offset) {
  if (const int error = refusal(file, size)) return fail(error);
  if (strikes(kReadFails, file, size)) return fail(EIO);
  if (strikes(kReadEndsEarly, file, size)) return 0;
  const ssize_t count =
      REAL(pread, file, bytes, strikes(kShortTransfers, file, size) ? size / 3 + 3 : size, offset);
  if (count > 0 && strikes(kReadCorrupts, file, size)) static_cast<char*>(bytes)[count / 3] ^= 4;
  return count;
}
}
