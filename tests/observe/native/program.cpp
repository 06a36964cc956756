// A compiled CUDA program, which holds two buffers and then asks for far too much.
#include <cstddef>

extern "C" {
int cuInit(unsigned flags);
int cuDevicePrimaryCtxRetain(void** context, int device);
int cuDevicePrimaryCtxReset_v2(int device);
int cuCtxSetCurrent(void* context);
int cuMemAlloc_v2(void** address, std::size_t size);

// As if the runtime were linked statically.
int cudaMalloc(void** address, std::size_t size) { return cuMemAlloc_v2(address, size); }
}

template <class Item>
int cudaMalloc(Item** address, std::size_t size) {
  return cudaMalloc(reinterpret_cast<void**>(address), size);
}

namespace solver {

static int make_grid(std::size_t size) {
  float* address;
  return cudaMalloc(&address, size);
}

}  // namespace solver

int main() {
  void* context;
  if (cuInit(0) || cuDevicePrimaryCtxRetain(&context, 0) || cuCtxSetCurrent(context)) return 1;
  for (int count = 0; count < 2; ++count) {
    if (solver::make_grid(8 << 20)) return 2;
  }
  if (!solver::make_grid(std::size_t{1} << 50)) return 3;
  return cuDevicePrimaryCtxReset_v2(0);
}
