#include "entry/frameworks/torch_pool.h"

#include "entry/frameworks/jump_slots.h"
#include "entry/runtime/pools.h"
#include "gpu/registry.h"
#include "observe/attribution/registry.h"

namespace oversub {
namespace {

constexpr std::string_view kLibrary = "libc10_cuda.so";
constexpr const char* kReportSymbol = "_ZN3c1027reportMemoryUsageToProfilerEPvlmmNS_6DeviceE";

struct TorchDevice {
  std::int8_t type;
  std::int8_t index;
};

void (*g_report)(void*, std::int64_t, std::size_t, std::size_t, TorchDevice);
int (*g_cuda_malloc)(void**, std::size_t);
int (*g_cuda_free)(void*);

// PyTorch holds its allocator's lock here, so a block's reports come in order.
void report(void* block, std::int64_t change, std::size_t used, std::size_t reserved,
            TorchDevice device) {
  const auto address = reinterpret_cast<CUdeviceptr>(block);
  if (change > 0) runtime::block_reused({address, static_cast<Bytes>(change)});
  if (change < 0) runtime::block_freed({address, static_cast<Bytes>(-change)});
  attribution::note_torch_block(address, change, used, device.index);
  g_report(block, change, used, reserved, device);
}

// The runtime's error codes for success and for no memory are the driver's.
int cuda_malloc(void** output, std::size_t size) {
  if (CUcontext context = nullptr; driver().cuCtxGetCurrent(&context) != CUDA_SUCCESS || !context) {
    g_cuda_free(nullptr);  // Makes this thread's context current.
  }
  if (size < kSmallestPaged || !runtime::needs_adapters()) {
    const int status = g_cuda_malloc(output, size);
    if (status == CUDA_SUCCESS)
      runtime::count_blocks({reinterpret_cast<CUdeviceptr>(*output), size});
    return status;
  }
  *output = reinterpret_cast<void*>(runtime::allocate_unhooked(size));
  return *output ? CUDA_SUCCESS : CUDA_ERROR_OUT_OF_MEMORY;
}

int cuda_free(void* address) {
  return runtime::free_unhooked(reinterpret_cast<CUdeviceptr>(address)) ? CUDA_SUCCESS
                                                                        : g_cuda_free(address);
}

template <class Function>
bool redirect(const char* symbol, Function* replacement, Function*& original) {
  return redirect_import(kLibrary, symbol, reinterpret_cast<void*>(replacement),
                         reinterpret_cast<void**>(&original));
}

}  // namespace

bool watch_torch_pool() {
  if (redirect("cudaFree", cuda_free, g_cuda_free))
    redirect("cudaMalloc", cuda_malloc, g_cuda_malloc);
  return redirect(kReportSymbol, report, g_report);
}

}  // namespace oversub
