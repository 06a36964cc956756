// The ways in which native code takes memory past malloc, and fails when malloc does.
#include <sys/mman.h>

#include <cstdlib>
#include <cstring>

namespace {

constexpr std::size_t kSmall = 4000;

}  // namespace

extern "C" {

void map_and_fill(int mib) {
  const std::size_t all = static_cast<std::size_t>(mib) << 20;
  void* memory = mmap(nullptr, all, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  std::memset(memory, 1, all);
}

// As Rust does.
void grow_or_abort() {
  while (void* block = std::malloc(kSmall)) std::memset(block, 1, kSmall);
  std::abort();
}

void grow_or_terminate() noexcept {
  for (;;) std::memset(new char[kSmall], 1, kSmall);
}

void grow_unchecked() {
  for (;;) std::memset(std::malloc(kSmall), 1, kSmall);
}

}  // extern "C"
