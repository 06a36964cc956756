// Preloaded: an allocator whose calloc writes its zeros.
#include <cstddef>
#include <cstring>

extern "C" {

void* __libc_malloc(std::size_t);

void* malloc(std::size_t size) { return __libc_malloc(size); }

void* calloc(std::size_t count, std::size_t each) {
  void* block = __libc_malloc(count * each);
  return block ? std::memset(block, 0, count * each) : nullptr;
}
}
