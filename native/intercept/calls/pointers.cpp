// Calls that ask about an address, or store one out of the hook's sight.
#include <cstring>
#include <unordered_map>

#include "base/notice.h"
#include "intercept/call.h"
#include "intercept/callers.h"

namespace oversub {
namespace {

template <class Value>
bool store(void* output, Value value) {
  std::memcpy(output, &value, sizeof value);
  return true;
}

// As for device memory, wherever the chunk is. False for an attribute that is the driver's to give.
bool describe(const Gpu& gpu, Extent whole, CUdeviceptr address, CUpointer_attribute attribute,
              void* output) {
  switch (attribute) {
    case CU_POINTER_ATTRIBUTE_CONTEXT:
      return store(output, gpu.context());
    case CU_POINTER_ATTRIBUTE_MEMORY_TYPE:
      return store<unsigned>(output, CU_MEMORYTYPE_DEVICE);
    case CU_POINTER_ATTRIBUTE_DEVICE_POINTER:
      return store(output, address);
    case CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL:
      return store<int>(output, gpu.device());
    case CU_POINTER_ATTRIBUTE_BUFFER_ID:  // Addresses are reused too rarely to matter.
    case CU_POINTER_ATTRIBUTE_RANGE_START_ADDR:
      return store(output, whole.address);
    case CU_POINTER_ATTRIBUTE_RANGE_SIZE:
      return store<std::size_t>(output, whole.size);
    case CU_POINTER_ATTRIBUTE_ACCESS_FLAGS:
      return store<unsigned>(output, CU_POINTER_ATTRIBUTE_ACCESS_FLAG_READWRITE);
    // Callers pass a bool or a zeroed int for these, so one byte is all that is safe to write.
    case CU_POINTER_ATTRIBUTE_MAPPED:
      return store(output, true);
    case CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE:
      return store(output, gpu.exports());
    case CU_POINTER_ATTRIBUTE_IS_MANAGED:
      return store(output, false);
    default:
      return false;
  }
}

// For memory that something out of the hook's sight is about to use. If it cannot be held, that may
// go ahead all the same, so all further work fails.
bool hold_until_freed(Call& call, CUdeviceptr address) try {
  const OwnCalls own;
  if (Pager* pager = pagers().at(address)) pager->hold(address);
  return true;
} catch (const PagingError& error) {
  failure::poison(std::string("an array that a communication library or a device uses "
                              "must stay in memory until it is freed, but oversub ") +
                      error.what(),
                  error.status);
  call.answer(error.status);
  return false;
}

// Such a library asks about a buffer before it gives it to a network card or another process, and
// remembers the answer.
bool hold_if_asked_to_send(Call& call, Pager& pager, CUdeviceptr address) {
  return pager.is_held(address) || !called_from_communication_library() ||
         hold_until_freed(call, address);
}

void add_queries(Handlers& handlers) {
  const auto one = [](Call& call, auto& params) {
    Pager* pager = pagers().at(params.ptr);
    if (!params.data || !pager) return;
    // Triton asks for this one for each argument of each launch.
    if (params.attribute != CU_POINTER_ATTRIBUTE_DEVICE_POINTER &&
        has_library_that_asks_about_buffers() && !hold_if_asked_to_send(call, *pager, params.ptr)) {
      return;
    }
    call.at_exit = [pager, &params](CUresult& result) {
      const auto whole = pager->requested_extent(params.ptr);
      if (!whole) return;
      if (describe(pager->gpu(), *whole, params.ptr, params.attribute, params.data)) {
        result = CUDA_SUCCESS;
      } else if (params.attribute == CU_POINTER_ATTRIBUTE_HOST_POINTER) {
        result = CUDA_ERROR_INVALID_VALUE;
      }
    };
  };
  const auto several = [](Call& call, auto& params) {
    Pager* pager = pagers().at(params.ptr);
    if (!pager) return;
    if (has_library_that_asks_about_buffers() && !hold_if_asked_to_send(call, *pager, params.ptr))
      return;
    call.at_exit = [pager, &params](CUresult& result) {
      const auto whole = pager->requested_extent(params.ptr);
      if (!whole || result != CUDA_SUCCESS) return;
      for (unsigned index = 0; index < params.numAttributes; ++index) {
        const CUpointer_attribute attribute = params.attributes[index];
        if (attribute == CU_POINTER_ATTRIBUTE_HOST_POINTER) store(params.data[index], nullptr);
        describe(pager->gpu(), *whole, params.ptr, attribute, params.data[index]);
      }
    };
  };
  const auto range = [](Call& call, auto& params) {
    Pager* pager = pagers().at(params.dptr);
    if (!pager || !hold_if_asked_to_send(call, *pager, params.dptr)) return;
    call.at_exit = [pager, &params](CUresult& result) {
      const auto whole = pager->requested_extent(params.dptr);
      if (!whole) return;
      if (params.pbase) *params.pbase = whole->address;
      if (params.psize) *params.psize = whole->size;
      result = CUDA_SUCCESS;
    };
  };
  OVERSUB_ON(kPaged, cuPointerGetAttribute, one);
  OVERSUB_ON(kPaged, cuPointerGetAttributes, several);
  OVERSUB_ON(kPaged, cuMemGetAddressRange_v2, range);
}

// Holds the allocation at `address` in place. If that cannot be done, the call fails.
std::optional<Extent> keep_allocation(Call& call, CUdeviceptr address) {
  Pager* pager = pagers().at(address);
  const auto whole = pager ? pager->table().extent_of(address) : std::nullopt;
  if (!whole) return std::nullopt;
  try {
    pager->keep(*whole);
    return whole;
  } catch (const PagingError& error) {
    alert(error.what());
    call.answer(error.status);
    return std::nullopt;
  }
}

// The driver checks that the address is mapped, and a descriptor that holds it in the clear is
// found by the scan like any other pointer. Otherwise nothing will show its use.
template <class Params>
void encode_tensor_map(Call& call, Params& params) {
  const auto whole = pagers().extent_of(reinterpret_cast<CUdeviceptr>(params.globalAddress));
  if (!whole) return;
  call.at_exit = [&call, &params](CUresult& result) {
    const auto address = reinterpret_cast<CUdeviceptr>(params.globalAddress);
    if (result != CUDA_SUCCESS || std::ranges::count(params.tensorMap->opaque, address) > 0) return;
    if (!keep_allocation(call, address)) result = CUDA_ERROR_OUT_OF_MEMORY;
  };
}

void unkeep(Extent extent) {
  if (Pager* pager = pagers().at(extent.address)) pager->unkeep(extent);
}

struct Textures {
  std::mutex mutex;
  std::unordered_map<CUtexObject, Extent> memory;
};

Textures& textures() {
  static Textures& instance = *new Textures;
  return instance;
}

void add_descriptors(Handlers& handlers) {
  const auto tensor_map = [](Call& call, auto& params) { encode_tensor_map(call, params); };
  OVERSUB_ON(kPaged, cuTensorMapEncodeTiled, tensor_map);
  OVERSUB_ON(kPaged, cuTensorMapEncodeIm2col, tensor_map);
  OVERSUB_ON(kPaged, cuTensorMapEncodeIm2colWide, tensor_map);
  OVERSUB_ON(kPaged, cuTensorMapReplaceAddress, tensor_map);

  const auto create = [](Call& call, auto& params) {
    const CUDA_RESOURCE_DESC* resource = params.pResDesc;
    if (!resource || (resource->resType != CU_RESOURCE_TYPE_LINEAR &&
                      resource->resType != CU_RESOURCE_TYPE_PITCH2D)) {
      return;
    }
    const auto kept = keep_allocation(call, resource->res.linear.devPtr);
    if (!kept) return;
    call.at_exit = [&params, extent = *kept](CUresult& result) {
      if (result != CUDA_SUCCESS) return unkeep(extent);
      std::lock_guard lock(textures().mutex);
      textures().memory[*params.pTexObject] = extent;
    };
  };
  const auto destroy = [](Call&, auto& params) {
    std::lock_guard lock(textures().mutex);
    if (const auto entry = textures().memory.extract(params.texObject)) unkeep(entry.mapped());
  };
  OVERSUB_ON(kPaged, cuTexObjectCreate, create);
  OVERSUB_ON(kPaged, cuTexObjectDestroy, destroy);
}

// Memory that is registered with a device never moves again.
void add_exports(Handlers& handlers) {
  const auto range = [](Call& call, auto& params) { hold_until_freed(call, params.dptr); };
  const auto rdma = [](Call& call, auto& params) { hold_until_freed(call, params.ptr); };
  OVERSUB_ON(kPaged, cuMemGetHandleForAddressRange, range);
  OVERSUB_ON(kPaged, cuPointerSetAttribute, rdma);

  // The driver would give one chunk's handle, which NCCL would take for the whole array's. It
  // refuses this for what cuMemAlloc gives, and callers are ready for that.
  const auto handle = [](Call& call, auto& params) {
    if (!pagers().at(reinterpret_cast<CUdeviceptr>(params.addr))) return;
    params.addr = nullptr;
    call.answer(CUDA_ERROR_INVALID_VALUE);
  };
  OVERSUB_ON(kPaged, cuMemRetainAllocationHandle, handle);
}

}  // namespace

void add_pointer_handlers(Handlers& handlers) {
  add_queries(handlers);
  add_descriptors(handlers);
  add_exports(handlers);
  add_peer_handlers(handlers);
  add_ipc_handlers(handlers);
}

}  // namespace oversub
