// Stands in for a library that allocates for itself, under whatever name it is built.
#include <cstddef>

extern "C" int cuMemAlloc_v2(void** address, std::size_t size);

extern "C" int make_workspace(void** address, std::size_t size) {
  return cuMemAlloc_v2(address, size);
}
