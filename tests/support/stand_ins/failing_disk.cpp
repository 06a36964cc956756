// Preloaded: makes the calls on the pager's spill file fail in the way that `disk_fault` says.
#include <dlfcn.h>
#include <fcntl.h>
#include <unistd.h>

#include <cerrno>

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

// Only chunks are moved in such sizes.
static bool strikes(Fault fault, size_t size) {
  if (size < 1 << 20 || __atomic_load_n(&disk_fault, __ATOMIC_RELAXED) != fault) return false;
  __atomic_add_fetch(&faults_made, 1, __ATOMIC_RELAXED);
  return true;
}

static int fail(int error) {
  errno = error;
  return -1;
}

static int refusal(int file, size_t size) {
  thread_local bool interrupted = false;
  if ((interrupted = !interrupted) && strikes(kInterruptions, size)) return EINTR;
  return fcntl(file, F_GETFL) & O_DIRECT && strikes(kNoDirectIo, size) ? EINVAL : 0;
}

int fallocate(int file, int mode, off_t offset, off_t size) {
  if (mode == 0 && strikes(kFull, size)) return fail(ENOSPC);
  return REAL(fallocate, file, mode, offset, size);
}

ssize_t pwrite(int file, const void* bytes, size_t size, off_t offset) {
  if (const int error = refusal(file, size)) return fail(error);
  if (strikes(kWriteFails, size)) return fail(EIO);
  if (strikes(kWriteIsLost, size)) return size;
  if (strikes(kWriteTears, size)) return REAL(pwrite, file, bytes, size / 2, offset), fail(ENOSPC);
  return REAL(pwrite, file, bytes, strikes(kShortTransfers, size) ? 700'003 : size, offset);
}

ssize_t pread(int file, void* bytes, size_t size, off_t offset) {
  if (const int error = refusal(file, size)) return fail(error);
  if (strikes(kReadFails, size)) return fail(EIO);
  if (strikes(kReadEndsEarly, size)) return 0;
  const ssize_t count =
      REAL(pread, file, bytes, strikes(kShortTransfers, size) ? 700'003 : size, offset);
  if (count > 0 && strikes(kReadCorrupts, size)) static_cast<char*>(bytes)[count / 3] ^= 4;
  return count;
}
}
