// Questions about an address.
#include <cstring>

#include "api/call.h"
#include "model/memory.h"

namespace sim {
namespace {

// Writes an attribute of `address`, or its blank value if `mapping` is null.
void write_attribute(void* data, CUpointer_attribute attribute, CUdeviceptr address,
                     const Mapping* mapping) {
  require(data);
  auto put = [&](auto value) { std::memcpy(data, &value, sizeof value); };
  bool on_host = mapping && mapping->physical->on_host();
  const Managed* managed = mapping ? mapping->managed.get() : nullptr;
  AddressSpace::Range range{};
  if (mapping) {
    range = mapping->kind == Mapping::Kind::kVmm
                ? address_space().reservation_at(address)
                : AddressSpace::Range{mapping->base, mapping->size};
  }
  switch (attribute) {
    case CU_POINTER_ATTRIBUTE_CONTEXT:
      return put(mapping ? mapping->owner : nullptr);
    case CU_POINTER_ATTRIBUTE_MEMORY_TYPE:
      return put(unsigned(!mapping ? 0 : on_host ? CU_MEMORYTYPE_HOST : CU_MEMORYTYPE_DEVICE));
    case CU_POINTER_ATTRIBUTE_DEVICE_POINTER:
      return put(mapping ? address : 0);
    case CU_POINTER_ATTRIBUTE_HOST_POINTER:
      return put(on_host || managed ? address : 0);
    case CU_POINTER_ATTRIBUTE_BUFFER_ID:
      return put(mapping ? mapping->id : 0);
    case CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL:
      if (managed) return put(managed->device);
      return put(!mapping ? int(CU_DEVICE_INVALID) : on_host ? 0 : mapping->physical->location);
    case CU_POINTER_ATTRIBUTE_RANGE_START_ADDR:
      return put(range.base);
    case CU_POINTER_ATTRIBUTE_RANGE_SIZE:
      return put(range.size);
    case CU_POINTER_ATTRIBUTE_MAPPED:
      return put(int(mapping != nullptr));
    case CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE:
      return put(int(mapping && mapping->kind == Mapping::Kind::kDevice));
    case CU_POINTER_ATTRIBUTE_ACCESS_FLAGS:
      return put(unsigned(mapping ? mapping->access_from(current_context().device) : 0));
    case CU_POINTER_ATTRIBUTE_IS_MANAGED:
      return put(int(managed != nullptr));
    case CU_POINTER_ATTRIBUTE_SYNC_MEMOPS:
      return put(0);
    case CU_POINTER_ATTRIBUTE_MEMPOOL_HANDLE:
      return put(CUmemoryPool{});
    default:
      not_modelled("pointer attribute " + std::to_string(attribute));
  }
}

}  // namespace

SIM_CALL(cuPointerGetAttribute, kInit, data, attribute, ptr) {
  MappingPtr mapping = address_space().find(ptr);
  require(mapping != nullptr);
  require(attribute != CU_POINTER_ATTRIBUTE_HOST_POINTER || mapping->physical->on_host() ||
          mapping->managed);
  write_attribute(data, attribute, ptr, mapping.get());
}

SIM_CALL(cuPointerGetAttributes, kInit, numAttributes, attributes, data, ptr) {
  require(numAttributes && attributes && data);
  MappingPtr mapping = address_space().find(ptr);
  for (unsigned i = 0; i < numAttributes; ++i) {
    write_attribute(data[i], attributes[i], ptr, mapping.get());
  }
}

// What libraries call before they register memory with a network card. Its effect is not modelled.
SIM_CALL(cuPointerSetAttribute, kInit, value, attribute, ptr) {
  require(value && attribute == CU_POINTER_ATTRIBUTE_SYNC_MEMOPS && address_space().find(ptr));
}

SIM_CALL(cuMemGetAddressRange_v2, kContext, pbase, psize, dptr) {
  MappingPtr mapping = address_space().find(dptr);
  require(mapping != nullptr, CUDA_ERROR_NOT_FOUND);
  if (pbase) *pbase = mapping->base;
  if (psize) *psize = mapping->size;
}

}  // namespace sim
