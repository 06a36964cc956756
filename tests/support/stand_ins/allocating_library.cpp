// Calls the driver from inside a library, whose file name the test chooses.
#include <cstddef>

extern "C" int cuMemAlloc_v2(void* output, std::size_t size);

extern "C" int allocate(void* output, std::size_t size) {
  const volatile int status = cuMemAlloc_v2(output, size);  // A tail call would leave no frame.
  return status;
}

extern "C" int call_from_here(int (*function)(void*, void*, void*), void* a, void* b, void* c) {
  const volatile int status = function(a, b, c);
  return status;
}

extern "C" int cuMemCreate(void* handle, std::size_t size, void* wanted, unsigned long long flags);

extern "C" int create(void* handle, std::size_t size, void* wanted) {
  const volatile int status = cuMemCreate(handle, size, wanted, 0);
  return status;
}
