#include "driver/driver.h"

#include <dlfcn.h>

#include <algorithm>

#include "base/fast_thread_local.h"

namespace oversub {
namespace {

OVERSUB_FAST_THREAD_LOCAL int t_own_calls = 0;

template <class... Args>
void resolve(void* library, const char* symbol, CUresult (*&entry)(Args...)) {
  void* address = library ? dlsym(library, symbol) : nullptr;
  entry = address ? reinterpret_cast<CUresult (*)(Args...)>(address)
                  : +[](Args...) { return CUDA_ERROR_NOT_SUPPORTED; };
}

Driver load() {
  Driver table;
  void* library = dlopen("libcuda.so.1", RTLD_NOW | RTLD_LOCAL);
  table.installed = library != nullptr;
#define OVERSUB_QUOTE(symbol) #symbol
#define OVERSUB_RESOLVE(name) resolve(library, OVERSUB_QUOTE(name), table.name);
  OVERSUB_DRIVER_CALLS(OVERSUB_RESOLVE)
  table.cuDriverGetVersion(&table.version);
  // The header asks for forms that came with CUDA 12.8 and 12.3.
  if (!driver_has("cuEventElapsedTime_v2")) {
    resolve(library, "cuEventElapsedTime", table.cuEventElapsedTime);
  }
  if (!driver_has("cuGraphGetEdges_v2")) {
    static CUresult (*get_edges)(CUgraph, CUgraphNode*, CUgraphNode*, std::size_t*);
    resolve(library, "cuGraphGetEdges", get_edges);
    table.cuGraphGetEdges = [](CUgraph graph, CUgraphNode* from, CUgraphNode* to,
                               CUgraphEdgeData* data, std::size_t* count) {
      if (data) std::fill_n(data, *count, CUgraphEdgeData{});
      return get_edges(graph, from, to, count);
    };
  }
  return table;
}

std::string describe(const char* call, CUresult result) {
  const char* name = nullptr;
  driver().cuGetErrorName(result, &name);
  return std::string(call) + " failed with " + (name ? name : std::to_string(result));
}

}  // namespace

const Driver& driver() {
  static const Driver table = load();
  return table;
}

bool driver_has(const char* symbol) {
  void* library = dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD);
  return library && dlsym(library, symbol);
}

int loaded_runtime_version() {
  for (const char* name : {"libcudart.so.13", "libcudart.so.12"}) {
    void* library = dlopen(name, RTLD_LAZY | RTLD_NOLOAD);
    void* ask = library ? dlsym(library, "cudaRuntimeGetVersion") : nullptr;
    int version = 0;
    if (ask && reinterpret_cast<int (*)(int*)>(ask)(&version) == 0) return version;
  }
  return 0;
}

std::string format_cuda_version(int version) {
  const std::string major = std::to_string(version / 1000);
  if (version % 1000 == kAnyMinorVersion) return major;
  return major + "." + std::to_string(version % 1000 / 10);
}

DriverError::DriverError(const char* call, CUresult result)
    : std::runtime_error(describe(call, result)), status(result) {}

OwnCalls::OwnCalls() {
  if (t_own_calls++ == 0) driver().cuThreadExchangeStreamCaptureMode(&mode_);
}

OwnCalls::~OwnCalls() {
  if (t_own_calls == 1) driver().cuThreadExchangeStreamCaptureMode(&mode_);
  --t_own_calls;
}

bool OwnCalls::active() { return t_own_calls > 0; }

InContext::InContext(CUcontext context) : context_(context) {
  driver().cuCtxGetCurrent(&previous_);
  if (previous_ != context_) driver().cuCtxSetCurrent(context_);
}

InContext::~InContext() {
  if (previous_ != context_) driver().cuCtxSetCurrent(previous_);
}

CUdevice device_of(CUcontext context) {
  const InContext current(context);
  CUcontext now = nullptr;
  CUdevice device = -1;
  driver().cuCtxGetCurrent(&now);
  return now == context && driver().cuCtxGetDevice(&device) == CUDA_SUCCESS ? device : -1;
}

std::string uuid_of(CUdevice device) {
  CUuuid uuid;
  if (driver().cuDeviceGetUuid(&uuid, device) != CUDA_SUCCESS) return "";
  return {uuid.bytes, sizeof uuid.bytes};
}

CUcontext primary_context(CUdevice device) {
  unsigned flags;
  int active = 0;
  driver().cuDevicePrimaryCtxGetState(device, &flags, &active);
  CUcontext primary;
  if (!active || driver().cuDevicePrimaryCtxRetain(&primary, device) != CUDA_SUCCESS)
    return nullptr;
  driver().cuDevicePrimaryCtxRelease(device);
  return primary;
}

Bytes resident_threads(CUdevice device) {
  int multiprocessors = 0, threads = 0;
  driver().cuDeviceGetAttribute(&multiprocessors, CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT, device);
  driver().cuDeviceGetAttribute(&threads, CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_MULTIPROCESSOR,
                                device);
  return Bytes{1} * multiprocessors * threads;
}

}  // namespace oversub
