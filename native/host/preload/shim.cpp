// Stands in front of malloc. It holds no policy, and does nothing until liboversub.so attaches.
#include "host/preload/shim.h"

#include <dlfcn.h>
#include <malloc.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <cstdio>
#include <cstdlib>

using namespace oversub::host;
using std::size_t;

extern "C" {
constinit Shim oversub_shim_v1 [[gnu::visibility("protected")]];
void* __libc_malloc(size_t);
}

namespace {

constexpr Shim& shim = oversub_shim_v1;
constexpr size_t kReadPiece = 4 << 20;

bool g_next_is_glibc = false;

template <class Function>
Function* find_next(Function*& slot, const char* name) {
  if (!slot) slot = reinterpret_cast<Function*>(dlsym(RTLD_NEXT, name));
  return slot;
}

// The first call comes before any thread exists. An old dlsym allocates, and copes with failure.
[[gnu::noinline]] bool find_allocator() {
  static bool finding = false;
  if (finding) return false;
  finding = true;
  find_next(shim.next.malloc, "malloc");
  find_next(shim.next.calloc, "calloc");
  find_next(shim.next.realloc, "realloc");
  find_next(shim.next.memalign, "memalign");
  find_next(shim.next.usable_size, "malloc_usable_size");
  find_next(shim.next.free, "free");
  g_next_is_glibc = shim.next.malloc == __libc_malloc;
  return true;
}

bool ready() { return shim.next.free || find_allocator(); }

bool is_hooked(size_t size) { return size >= shim.threshold.load(std::memory_order_acquire); }

const Hooks& hooks() { return *shim.hooks.load(std::memory_order_acquire); }

// False for nearly every small block, at the cost of a load or two.
bool may_be_array(void* block) {
  if (!block || !shim.hooks.load(std::memory_order_relaxed)) return false;
  if (reinterpret_cast<uintptr_t>(block) % kArrayAlignment == 0) return true;
  // glibc keeps a block's size just before it.
  const size_t size =
      g_next_is_glibc ? static_cast<size_t*>(block)[-1] : shim.next.usable_size(block);
  return size >= kSmallestArray;
}

void* allocate_aligned(size_t alignment, size_t size, const void* caller) {
  if (is_hooked(size)) return hooks().allocate({size, alignment, false, caller});
  return ready() ? shim.next.memalign(alignment, size) : nullptr;
}

// A signal cannot pause a thread inside read(2), which could then fill all of RAM in one call.
bool should_split(int fd, size_t size) {
  struct stat file;
  return size > kReadPiece && shim.split_reads && fstat(fd, &file) == 0 && S_ISREG(file.st_mode);
}

template <class ReadAt>
ssize_t read_in_pieces(size_t size, ReadAt read_at) {
  size_t done = 0;
  while (done < size) {
    const size_t piece = size - done < kReadPiece ? size - done : kReadPiece;
    const ssize_t count = read_at(done, piece);
    if (count < 0) return done ? static_cast<ssize_t>(done) : count;
    done += count;
    if (static_cast<size_t>(count) < piece) break;
  }
  return done;
}

// An array can move only while every thread is stopped, so none may block the signal for that.
const sigset_t* sparing_pause(int how, const sigset_t* signals, sigset_t& copy) {
  if (!signals || how == SIG_UNBLOCK || !shim.hooks) return signals;
  copy = *signals;
  sigdelset(&copy, kPauseSignal);
  return &copy;
}

ssize_t (*g_read)(int, void*, size_t);
ssize_t (*g_pread)(int, void*, size_t, off64_t);
size_t (*g_fread)(void*, size_t, size_t, FILE*);
int (*g_pthread_sigmask)(int, const sigset_t*, sigset_t*);
int (*g_sigprocmask)(int, const sigset_t*, sigset_t*);

// These are called from signal handlers, where dlsym is not safe.
[[gnu::constructor]] void find_the_rest() {
  ready();
  find_next(g_read, "read");
  find_next(g_pread, "pread64");
  find_next(g_pthread_sigmask, "pthread_sigmask");
  find_next(g_sigprocmask, "sigprocmask");
}

}  // namespace

#define CALLER __builtin_return_address(0)

extern "C" {

void* malloc(size_t size) noexcept {
  if (is_hooked(size)) [[unlikely]]
    return hooks().allocate({size, 0, false, CALLER});
  return ready() ? shim.next.malloc(size) : nullptr;
}

void* calloc(size_t count, size_t each) noexcept {
  if (size_t size; !__builtin_mul_overflow(count, each, &size) && is_hooked(size)) [[unlikely]] {
    return hooks().allocate({size, 0, true, CALLER});
  }
  return ready() ? shim.next.calloc(count, each) : nullptr;
}

void* realloc(void* block, size_t size) noexcept {
  if (is_hooked(size) || may_be_array(block)) [[unlikely]] {
    return hooks().reallocate(block, {size, 0, false, CALLER});
  }
  return ready() ? shim.next.realloc(block, size) : nullptr;
}

void free(void* block) noexcept {
  if (may_be_array(block)) [[unlikely]]
    return hooks().free(block);
  if (ready()) shim.next.free(block);
}

size_t malloc_usable_size(void* block) noexcept {
  if (may_be_array(block)) return hooks().usable_size(block);
  return ready() ? shim.next.usable_size(block) : 0;
}

void* memalign(size_t alignment, size_t size) noexcept {
  return allocate_aligned(alignment, size, CALLER);
}

void* aligned_alloc(size_t alignment, size_t size) noexcept {
  return allocate_aligned(alignment, size, CALLER);
}

int posix_memalign(void** result, size_t alignment, size_t size) noexcept {
  if (alignment < sizeof(void*) || (alignment & (alignment - 1))) return EINVAL;
  void* block = allocate_aligned(alignment, size, CALLER);
  if (!block) return ENOMEM;
  *result = block;
  return 0;
}

ssize_t read(int fd, void* buffer, size_t size) {
  find_next(g_read, "read");
  if (!should_split(fd, size)) return g_read(fd, buffer, size);
  return read_in_pieces(size, [&](size_t at, size_t piece) {
    return g_read(fd, static_cast<char*>(buffer) + at, piece);
  });
}

ssize_t pread64(int fd, void* buffer, size_t size, off64_t offset) {
  find_next(g_pread, "pread64");
  if (!should_split(fd, size)) return g_pread(fd, buffer, size, offset);
  return read_in_pieces(size, [&](size_t at, size_t piece) {
    return g_pread(fd, static_cast<char*>(buffer) + at, piece, offset + at);
  });
}

ssize_t pread(int fd, void* buffer, size_t size, off_t offset) {
  return pread64(fd, buffer, size, offset);
}

size_t fread(void* buffer, size_t each, size_t count, FILE* stream) {
  find_next(g_fread, "fread");
  size_t size;
  if (__builtin_mul_overflow(count, each, &size) || size <= kReadPiece || !shim.split_reads) {
    return g_fread(buffer, each, count, stream);
  }
  const size_t done = read_in_pieces(size, [&](size_t at, size_t piece) {
    return g_fread(static_cast<char*>(buffer) + at, 1, piece, stream);
  });
  return done / each;
}

int pthread_sigmask(int how, const sigset_t* signals, sigset_t* old) noexcept {
  sigset_t copy;
  return find_next(g_pthread_sigmask, "pthread_sigmask")(how, sparing_pause(how, signals, copy),
                                                         old);
}

int sigprocmask(int how, const sigset_t* signals, sigset_t* old) noexcept {
  sigset_t copy;
  return find_next(g_sigprocmask, "sigprocmask")(how, sparing_pause(how, signals, copy), old);
}

}  // extern "C"
