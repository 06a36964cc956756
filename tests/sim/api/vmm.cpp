// Virtual memory management. None of it needs a context, is stream-ordered, or waits for work.
#include <span>

#include "api/call.h"
#include "model/memory.h"

namespace sim {
namespace {

void require_vmm() { require(options().vmm, CUDA_ERROR_NOT_SUPPORTED); }

int location_of(const CUmemLocation& location) {
  require_vmm();
  if (location.type == CU_MEM_LOCATION_TYPE_DEVICE) {
    require_device(location.id);
    return location.id;
  }
  require(options().host_numa);
  if (location.type == CU_MEM_LOCATION_TYPE_HOST) {
    require(options().driver_version >= 13000);
    return kHost;
  }
  require(location.type == CU_MEM_LOCATION_TYPE_HOST_NUMA && options().driver_version >= 12020);
  require(location.id >= 0 && location.id < options().numa_nodes);
  return kHost;
}

int location_of(const CUmemAllocationProp* properties) {
  require(properties && properties->type == CU_MEM_ALLOCATION_TYPE_PINNED);
  if (properties->requestedHandleTypes) {
    require(options().exports, CUDA_ERROR_NOT_SUPPORTED);
    if (properties->requestedHandleTypes != CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR) {
      not_modelled("handles that are not files");
    }
  }
  return location_of(properties->location);
}

}  // namespace

SIM_EXPORT int64_t simBytesOnNode(int node) {
  Locked locked;
  return bytes_on_node(node);
}

SIM_CALL(cuMemGetAllocationGranularity, kInit, granularity, prop, option) {
  location_of(prop);
  out(granularity) = kGranularity;
}

SIM_CALL(cuMemAddressReserve, kInit, ptr, size, alignment, addr, flags) {
  require_vmm();
  require(ptr && size && size % kGranularity == 0 && !(alignment & (alignment - 1)) && !flags);
  *ptr = address_space().reserve(size, std::max(alignment, kGranularity));
}

SIM_CALL(cuMemAddressFree, kInit, ptr, size) { address_space().unreserve({ptr, size}); }

SIM_CALL(cuMemCreate, kInit, handle, size, prop, flags) {
  require(handle && size && size % kGranularity == 0 && !flags);
  const int location = location_of(prop);
  const bool names_node = prop->location.type == CU_MEM_LOCATION_TYPE_HOST_NUMA;
  // As in a container or a cpuset, only this call tells that a node is out of bounds.
  require(!names_node || !(options().refused_nodes >> prop->location.id & 1));
  auto physical =
      std::make_shared<Physical>(location, size, names_node ? prop->location.id : kAnyNode);
  physical->exportable = prop->requestedHandleTypes;
  *handle = publish<CUmemGenericAllocationHandle>(physical);
}

SIM_CALL(cuMemRelease, kInit, handle) {
  withdraw(*object<Physical>(handle, CUDA_ERROR_INVALID_VALUE));
}

SIM_CALL(cuMemMap, kInit, ptr, size, offset, handle, flags) {
  auto physical = object<Physical>(handle, CUDA_ERROR_INVALID_VALUE);
  require(!flags);
  require(offset == 0 && size == physical->size, CUDA_ERROR_NOT_SUPPORTED);
  address_space().map(ptr, physical);
}

SIM_CALL(cuMemUnmap, kInit, ptr, size) {
  for (MappingPtr& mapping : address_space().tile({ptr, size})) address_space().remove(mapping);
}

SIM_CALL(cuMemSetAccess, kInit, ptr, size, desc, count) {
  require(desc && count);
  std::vector<MappingPtr> mappings = address_space().tile({ptr, size});
  for (const CUmemAccessDesc& access : std::span(desc, count)) {
    if (const int device = location_of(access.location); device != kHost) {
      for (auto& mapping : mappings) {
        const int owner = mapping->physical->location;
        require(options().peer_access || owner < 0 || owner == device, CUDA_ERROR_INVALID_DEVICE);
      }
      continue;
    }
    for (auto& mapping : mappings) require(mapping->physical->on_host(), CUDA_ERROR_NOT_SUPPORTED);
  }
  for (const CUmemAccessDesc& access : std::span(desc, count)) {
    for (auto& mapping : mappings) mapping->set_access(location_of(access.location), access.flags);
  }
}

}  // namespace sim
