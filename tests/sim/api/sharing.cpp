// Memory that other devices and other processes reach.
#include <fcntl.h>
#include <unistd.h>

#include <cstring>

#include "api/call.h"
#include "model/memory.h"
#include "model/stream.h"

namespace sim {
namespace {

struct IpcHandle {
  static constexpr uint64_t kMagic = 0x53494d495043;
  uint64_t magic;
  pid_t process;
  int file;
};

}  // namespace

SIM_CALL(cuDeviceCanAccessPeer, kInit, canAccessPeer, dev, peerDev) {
  require_device(dev);
  require_device(peerDev);
  out(canAccessPeer) = options().peer_access && dev != peerDev;
}

SIM_CALL(cuCtxEnablePeerAccess, kContext, peerContext, Flags) {
  const int owner = context_of(peerContext).device;
  require(Flags == 0);
  require(options().peer_access && owner != current_context().device,
          CUDA_ERROR_PEER_ACCESS_UNSUPPORTED);
  require(current_context().peers.insert(owner).second, CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED);
}

SIM_CALL(cuCtxDisablePeerAccess, kContext, peerContext) {
  require(current_context().peers.erase(context_of(peerContext).device),
          CUDA_ERROR_PEER_ACCESS_NOT_ENABLED);
}

SIM_CALL(cuIpcGetMemHandle, kContext, pHandle, dptr) {
  MappingPtr mapping = address_space().find(dptr);
  require(mapping && mapping->kind == Mapping::Kind::kDevice && mapping->physical->location >= 0);
  const IpcHandle handle{IpcHandle::kMagic, getpid(), mapping->physical->file()};
  out(pHandle) = {};
  std::memcpy(pHandle, &handle, sizeof handle);
}

SIM_CALL(cuIpcOpenMemHandle_v2, kContext, pdptr, handle, Flags) {
  IpcHandle given;
  std::memcpy(&given, &handle, sizeof given);
  require(pdptr && given.magic == IpcHandle::kMagic);
  require(given.process != getpid(), CUDA_ERROR_INVALID_CONTEXT);
  const auto path = "/proc/" + std::to_string(given.process) + "/fd/" + std::to_string(given.file);
  const int file = open(path.c_str(), O_RDWR | O_CLOEXEC);
  require(file >= 0, CUDA_ERROR_INVALID_HANDLE);
  *pdptr = address_space().adopt(current_context(), std::make_shared<Physical>(file));
}

SIM_CALL(cuIpcCloseMemHandle, kContext, dptr) {
  MappingPtr mapping = address_space().find(dptr);
  require(mapping && mapping->base == dptr && mapping->kind == Mapping::Kind::kDevice &&
          mapping->physical->location == kUnplaced);
  drain(*mapping->owner);
  address_space().remove(mapping);
}

SIM_CALL(cuMemExportToShareableHandle, kInit, shareableHandle, handle, handleType, flags) {
  auto physical = object<Physical>(handle, CUDA_ERROR_INVALID_VALUE);
  require(physical->exportable && handleType == CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR && !flags);
  out(static_cast<int*>(shareableHandle)) = fcntl(physical->file(), F_DUPFD_CLOEXEC, 0);
}

SIM_CALL(cuMemImportFromShareableHandle, kInit, handle, osHandle, shHandleType) {
  require(handle && shHandleType == CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR);
  const int file =
      fcntl(static_cast<int>(reinterpret_cast<intptr_t>(osHandle)), F_DUPFD_CLOEXEC, 0);
  require(file >= 0);
  *handle = publish<CUmemGenericAllocationHandle>(std::make_shared<Physical>(file));
}

SIM_CALL(cuMemRetainAllocationHandle, kInit, handle, addr) {
  MappingPtr mapping = address_space().find(reinterpret_cast<CUdeviceptr>(addr));
  require(handle && mapping && mapping->kind == Mapping::Kind::kVmm);
  not_modelled("a second reference to a handle");
}

}  // namespace sim
