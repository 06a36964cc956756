// Allocates GPU memory from inside a library, whose file name the test chooses.
#include <cstddef>

extern "C" int cuMemAlloc_v2(void* output, std::size_t size);

extern "C" int allocate(void* output, std::size_t size) {
  const volatile int status = cuMemAlloc_v2(output, size);  // A tail call would leave no frame.
  return status;
}
