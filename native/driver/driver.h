#pragma once

#include <cuda.h>

#include <stdexcept>
#include <string>

#include "base/bytes.h"

// The one door to the CUDA driver. cuda.h turns each name into its versioned symbol.
#define OVERSUB_DRIVER_CALLS(X)         \
  X(cuCtxGetCurrent)                    \
  X(cuCtxGetDevice)                     \
  X(cuCtxGetLimit)                      \
  X(cuCtxGetStreamPriorityRange)        \
  X(cuCtxSetCurrent)                    \
  X(cuCtxSynchronize)                   \
  X(cuDeviceCanAccessPeer)              \
  X(cuDeviceGetAttribute)               \
  X(cuDeviceGetCount)                   \
  X(cuDeviceGetDefaultMemPool)          \
  X(cuDeviceGetGraphMemAttribute)       \
  X(cuDeviceGetName)                    \
  X(cuDeviceGetUuid)                    \
  X(cuDevicePrimaryCtxGetState)         \
  X(cuDevicePrimaryCtxRelease)          \
  X(cuDevicePrimaryCtxRetain)           \
  X(cuDriverGetVersion)                 \
  X(cuEventCreate)                      \
  X(cuEventDestroy)                     \
  X(cuEventElapsedTime)                 \
  X(cuEventQuery)                       \
  X(cuEventRecord)                      \
  X(cuEventSynchronize)                 \
  X(cuFuncGetAttribute)                 \
  X(cuFuncGetModule)                    \
  X(cuFuncGetName)                      \
  X(cuFuncGetParamInfo)                 \
  X(cuGetErrorName)                     \
  X(cuGraphChildGraphNodeGetGraph)      \
  X(cuGraphClone)                       \
  X(cuGraphDestroy)                     \
  X(cuGraphDestroyNode)                 \
  X(cuGraphExecChildGraphNodeSetParams) \
  X(cuGraphExecDestroy)                 \
  X(cuGraphExecGetFlags)                \
  X(cuGraphExecKernelNodeSetParams)     \
  X(cuGraphExecMemcpyNodeSetParams)     \
  X(cuGraphExecMemsetNodeSetParams)     \
  X(cuGraphExecNodeSetParams)           \
  X(cuGraphGetEdges)                    \
  X(cuGraphGetNodes)                    \
  X(cuGraphInstantiate)                 \
  X(cuGraphKernelNodeGetParams)         \
  X(cuGraphKernelNodeSetParams)         \
  X(cuGraphLaunch)                      \
  X(cuGraphMemcpyNodeGetParams)         \
  X(cuGraphMemsetNodeGetParams)         \
  X(cuGraphNodeFindInClone)             \
  X(cuGraphNodeGetType)                 \
  X(cuGraphUpload)                      \
  X(cuKernelGetAttribute)               \
  X(cuKernelGetFunction)                \
  X(cuKernelGetLibrary)                 \
  X(cuKernelGetName)                    \
  X(cuKernelGetParamInfo)               \
  X(cuLaunchKernel)                     \
  X(cuMemAddressFree)                   \
  X(cuMemAddressReserve)                \
  X(cuMemAlloc)                         \
  X(cuMemAllocAsync)                    \
  X(cuMemAllocFromPoolAsync)            \
  X(cuMemAllocPitch)                    \
  X(cuMemCreate)                        \
  X(cuMemExportToShareableHandle)       \
  X(cuMemFree)                          \
  X(cuMemFreeHost)                      \
  X(cuMemGetAddressRange)               \
  X(cuMemGetAllocationGranularity)      \
  X(cuMemGetInfo)                       \
  X(cuMemHostAlloc)                     \
  X(cuMemHostGetDevicePointer)          \
  X(cuMemHostRegister)                  \
  X(cuMemHostUnregister)                \
  X(cuMemImportFromShareableHandle)     \
  X(cuMemMap)                           \
  X(cuMemPoolGetAttribute)              \
  X(cuMemRelease)                       \
  X(cuMemSetAccess)                     \
  X(cuMemUnmap)                         \
  X(cuMemcpy2DAsync)                    \
  X(cuMemcpy3DAsync)                    \
  X(cuMemcpy3DPeerAsync)                \
  X(cuMemcpyAsync)                      \
  X(cuMemcpyDtoDAsync)                  \
  X(cuMemcpyDtoHAsync)                  \
  X(cuMemcpyHtoDAsync)                  \
  X(cuMemcpyPeerAsync)                  \
  X(cuMemsetD16Async)                   \
  X(cuMemsetD2D16Async)                 \
  X(cuMemsetD2D32Async)                 \
  X(cuMemsetD2D8Async)                  \
  X(cuMemsetD32Async)                   \
  X(cuMemsetD8Async)                    \
  X(cuModuleGetFunction)                \
  X(cuModuleLoadData)                   \
  X(cuModuleUnload)                     \
  X(cuPointerGetAttribute)              \
  X(cuPointerGetAttributes)             \
  X(cuStreamCreateWithPriority)         \
  X(cuStreamDestroy)                    \
  X(cuStreamGetCtx)                     \
  X(cuStreamIsCapturing)                \
  X(cuStreamSynchronize)                \
  X(cuStreamWaitEvent)                  \
  X(cuThreadExchangeStreamCaptureMode)

namespace oversub {

// A call that this driver lacks returns CUDA_ERROR_NOT_SUPPORTED.
struct Driver {
#define OVERSUB_MEMBER(name) decltype(&::name) name;
  OVERSUB_DRIVER_CALLS(OVERSUB_MEMBER)
#undef OVERSUB_MEMBER
  bool installed = false;
  int version = 0;
};

// Loads libcuda on first use, without initialising it.
const Driver& driver();

bool driver_has(const char* symbol);
// Of the newest CUDA runtime that is loaded as a library of its own, or 0.
int loaded_runtime_version();
// Added to a major version whose minor one is not known.
inline constexpr int kAnyMinorVersion = 999;
std::string format_cuda_version(int version);

class DriverError : public std::runtime_error {
 public:
  DriverError(const char* call, CUresult result);
  CUresult status;
};

inline void check(CUresult result, const char* call) {
  if (result != CUDA_SUCCESS) throw DriverError(call, result);
}

#define OVERSUB_CU(name, ...) ::oversub::check(::oversub::driver().name(__VA_ARGS__), #name)

// While one lives, this thread's driver calls are oversub's own: the hook lets them pass, and they
// do not disturb a graph capture of the program's.
class OwnCalls {
 public:
  OwnCalls();
  ~OwnCalls();
  OwnCalls(const OwnCalls&) = delete;
  OwnCalls& operator=(const OwnCalls&) = delete;

  static bool active();

 private:
  CUstreamCaptureMode mode_ = CU_STREAM_CAPTURE_MODE_RELAXED;
};

// Makes a context current for a while. A thread of the program may have another one, or none.
class InContext {
 public:
  explicit InContext(CUcontext context);
  ~InContext();
  InContext(const InContext&) = delete;
  InContext& operator=(const InContext&) = delete;

 private:
  CUcontext context_;
  CUcontext previous_ = nullptr;
};

// -1 if it is not a context.
CUdevice device_of(CUcontext context);
// Its 16 bytes, or none if there is no such device.
std::string uuid_of(CUdevice device);
// Null unless it is active.
CUcontext primary_context(CUdevice device);

// How many threads the GPU runs at once. Each has a stack.
Bytes resident_threads(CUdevice device);

// The driver does not hand out quite all that it calls free, and a process's size jitters.
inline constexpr Bytes kFreeMemoryJitter = 8 * kMiB;

}  // namespace oversub
