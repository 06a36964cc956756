// Copies. Each returns as early as CUDA's documented synchronisation behaviour allows.
#include <bit>

#include "api/call.h"
#include "model/capture.h"

// Stands for any call that oversub has never heard of. `copy` is its target, source and size.
constexpr uint32_t CUPTI_DRIVER_TRACE_CBID_cuMemcpyOfALaterRelease = 1000;
struct cuMemcpyOfALaterRelease_params {
  const CUdeviceptr* copy;
  CUstream hStream;
};

namespace sim {
namespace {

// A pageable source up to this size is staged, so the call returns before the bytes arrive.
constexpr size_t kStagingSize = 1 << 20;

enum class Form { kSync, kAsync };

struct Endpoint {
  CUmemorytype type;
  CUdeviceptr address;
};

Endpoint on_device(CUdeviceptr address) { return {CU_MEMORYTYPE_DEVICE, address}; }
Endpoint on_host(const void* address) { return {CU_MEMORYTYPE_HOST, CUdeviceptr(address)}; }
Endpoint unified(CUdeviceptr address) { return {CU_MEMORYTYPE_UNIFIED, address}; }

Access::Side side_of(CUmemorytype type, const void* host, CUdeviceptr device, size_t offset) {
  if (type == CU_MEMORYTYPE_ARRAY) not_modelled("CUDA arrays");
  CUdeviceptr base = type == CU_MEMORYTYPE_HOST ? CUdeviceptr(host) : device;
  require(base && type >= CU_MEMORYTYPE_HOST && type <= CU_MEMORYTYPE_UNIFIED);
  CUdeviceptr address = base + offset;
  bool pageable = address_space().is_pageable(address);
  if (type == CU_MEMORYTYPE_DEVICE) require(!pageable);
  if (type == CU_MEMORYTYPE_HOST && !pageable) {
    MappingPtr mapping = address_space().find(address);
    require(mapping && mapping->access_from(kHost) != CU_MEM_ACCESS_FLAGS_PROT_NONE);
  }
  return {address, pageable};
}

Copy make_copy(const CUDA_MEMCPY3D& d) {
  if (d.Height > 1 || d.Depth > 1) {
    require(d.srcPitch >= d.WidthInBytes && d.dstPitch >= d.WidthInBytes);
  }
  if (d.Depth > 1) require(d.srcHeight >= d.Height && d.dstHeight >= d.Height);
  size_t to_offset = (d.dstZ * d.dstHeight + d.dstY) * d.dstPitch + d.dstXInBytes;
  size_t from_offset = (d.srcZ * d.srcHeight + d.srcY) * d.srcPitch + d.srcXInBytes;
  return {d,
          {side_of(d.dstMemoryType, d.dstHost, d.dstDevice, to_offset), d.dstPitch,
           d.dstPitch * d.dstHeight},
          {side_of(d.srcMemoryType, d.srcHost, d.srcDevice, from_offset), d.srcPitch,
           d.srcPitch * d.srcHeight}};
}

bool try_to_stage(Copy& copy) {
  const CUDA_MEMCPY3D& d = copy.description;
  CUdeviceptr first = copy.from.start.address;
  size_t span = copy.from.row(d.Height - 1, d.Depth - 1).address + d.WidthInBytes - first;
  if (span > kStagingSize) return false;
  auto* bytes = reinterpret_cast<const char*>(first);
  copy.staged = std::make_shared<std::vector<char>>(bytes, bytes + span);
  copy.from.start.address = CUdeviceptr(copy.staged->data());
  return true;
}

bool is_for_cpu(CUmemorytype type, Access::Side side) {
  if (type == CU_MEMORYTYPE_HOST || side.pageable) return true;
  MappingPtr mapping = address_space().find(side.address);
  return mapping && mapping->kind == Mapping::Kind::kPinned;
}

struct Contexts {
  CUcontext to = nullptr, from = nullptr;
};

void copy_3d(const CUDA_MEMCPY3D& d, Form form, CUstream handle, Contexts named = {}) {
  if (!d.WidthInBytes || !d.Height || !d.Depth) return;
  auto stream = form == Form::kSync ? uncaptured_stream(handle) : stream_for_work(handle);
  Copy copy = make_copy(d);
  if (named.to) copy.to.start.named = &context_of(named.to);
  if (named.from) copy.from.start.named = &context_of(named.from);
  // A peer copy with no stream comes after the work of both contexts.
  for (const Context* context : {copy.to.start.named, copy.from.start.named}) {
    if (context && form == Form::kSync && context->active) synchronize(*context->legacy_stream);
  }
  bool from_cpu = is_for_cpu(d.srcMemoryType, copy.from.start);
  bool to_cpu = is_for_cpu(d.dstMemoryType, copy.to.start);
  bool waits = copy.to.start.pageable || (form == Form::kSync && (from_cpu || to_cpu || named.to));
  if (copy.from.start.pageable && !stream->capture) {
    if (form == Form::kSync) synchronize(*stream);
    waits = to_cpu || !try_to_stage(copy);
  }
  WorkPtr work = submit(*stream, std::move(copy));
  if (!work || !waits) return;
  wait_for(work);
  require_healthy(*stream->owner);
}

void copy_2d(const CUDA_MEMCPY2D* plane, Form form, CUstream stream = nullptr) {
  require(plane);
  CUDA_MEMCPY3D d{.WidthInBytes = plane->WidthInBytes, .Height = plane->Height, .Depth = 1};
#define TAKE(field)                 \
  d.src##field = plane->src##field; \
  d.dst##field = plane->dst##field
  TAKE(XInBytes);
  TAKE(Y);
  TAKE(MemoryType);
  TAKE(Host);
  TAKE(Device);
  TAKE(Pitch);
#undef TAKE
  copy_3d(d, form, stream);
}

void copy_peer(const CUDA_MEMCPY3D_PEER* peer, Form form, CUstream stream = nullptr) {
  static_assert(sizeof(CUDA_MEMCPY3D_PEER) == sizeof(CUDA_MEMCPY3D));
  require(peer);
  auto d = std::bit_cast<CUDA_MEMCPY3D>(*peer);
  d.reserved0 = d.reserved1 = nullptr;
  copy_3d(d, form, stream, {peer->dstContext, peer->srcContext});
}

void copy_1d(Endpoint to, Endpoint from, size_t size, Form form, CUstream stream = nullptr,
             Contexts named = {}) {
  CUDA_MEMCPY3D d{.srcMemoryType = from.type,
                  .dstMemoryType = to.type,
                  .WidthInBytes = size,
                  .Height = 1,
                  .Depth = 1};
  if (from.type == CU_MEMORYTYPE_HOST) {
    d.srcHost = reinterpret_cast<void*>(from.address);
  } else {
    d.srcDevice = from.address;
  }
  if (to.type == CU_MEMORYTYPE_HOST) {
    d.dstHost = reinterpret_cast<void*>(to.address);
  } else {
    d.dstDevice = to.address;
  }
  copy_3d(d, form, stream, named);
}

}  // namespace

SIM_STREAM_CALL(cuMemcpy, _ptds, dst, src, ByteCount) {
  copy_1d(unified(dst), unified(src), ByteCount, Form::kSync);
}

SIM_STREAM_CALL(cuMemcpyHtoD_v2, _ptds, dstDevice, srcHost, ByteCount) {
  copy_1d(on_device(dstDevice), on_host(srcHost), ByteCount, Form::kSync);
}

SIM_STREAM_CALL(cuMemcpyDtoH_v2, _ptds, dstHost, srcDevice, ByteCount) {
  copy_1d(on_host(dstHost), on_device(srcDevice), ByteCount, Form::kSync);
}

SIM_STREAM_CALL(cuMemcpyDtoD_v2, _ptds, dstDevice, srcDevice, ByteCount) {
  copy_1d(on_device(dstDevice), on_device(srcDevice), ByteCount, Form::kSync);
}

SIM_STREAM_CALL(cuMemcpyAsync, _ptsz, dst, src, ByteCount, hStream) {
  copy_1d(unified(dst), unified(src), ByteCount, Form::kAsync, hStream);
}

SIM_CALL(cuMemcpyWithAttributesAsync, kContext, dst, src, size, attr, hStream) {
  copy_1d(unified(dst), unified(src), size, Form::kAsync, hStream);
}

SIM_CALL(cuMemcpyOfALaterRelease, kContext, copy, hStream) {
  copy_1d(unified(copy[0]), unified(copy[1]), copy[2], Form::kAsync, hStream);
}

SIM_STREAM_CALL(cuMemcpyHtoDAsync_v2, _ptsz, dstDevice, srcHost, ByteCount, hStream) {
  copy_1d(on_device(dstDevice), on_host(srcHost), ByteCount, Form::kAsync, hStream);
}

SIM_STREAM_CALL(cuMemcpyDtoHAsync_v2, _ptsz, dstHost, srcDevice, ByteCount, hStream) {
  copy_1d(on_host(dstHost), on_device(srcDevice), ByteCount, Form::kAsync, hStream);
}

SIM_STREAM_CALL(cuMemcpyDtoDAsync_v2, _ptsz, dstDevice, srcDevice, ByteCount, hStream) {
  copy_1d(on_device(dstDevice), on_device(srcDevice), ByteCount, Form::kAsync, hStream);
}

SIM_STREAM_CALL(cuMemcpyPeer, _ptds, dstDevice, dstContext, srcDevice, srcContext, ByteCount) {
  copy_1d(on_device(dstDevice), on_device(srcDevice), ByteCount, Form::kSync, nullptr,
          {dstContext, srcContext});
}

SIM_STREAM_CALL(cuMemcpyPeerAsync, _ptsz, dstDevice, dstContext, srcDevice, srcContext, ByteCount,
                hStream) {
  require(!stream_for_work(hStream)->capture, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);
  copy_1d(on_device(dstDevice), on_device(srcDevice), ByteCount, Form::kAsync, hStream,
          {dstContext, srcContext});
}

SIM_STREAM_CALL(cuMemcpy2D_v2, _ptds, pCopy) { copy_2d(pCopy, Form::kSync); }

SIM_STREAM_CALL(cuMemcpy2DUnaligned_v2, _ptds, pCopy) { copy_2d(pCopy, Form::kSync); }

SIM_STREAM_CALL(cuMemcpy2DAsync_v2, _ptsz, pCopy, hStream) {
  copy_2d(pCopy, Form::kAsync, hStream);
}

SIM_STREAM_CALL(cuMemcpy3D_v2, _ptds, pCopy) {
  require(pCopy);
  copy_3d(*pCopy, Form::kSync, nullptr);
}

SIM_STREAM_CALL(cuMemcpy3DAsync_v2, _ptsz, pCopy, hStream) {
  require(pCopy);
  copy_3d(*pCopy, Form::kAsync, hStream);
}

SIM_STREAM_CALL(cuMemcpy3DPeer, _ptds, pCopy) { copy_peer(pCopy, Form::kSync); }

SIM_STREAM_CALL(cuMemcpy3DPeerAsync, _ptsz, pCopy, hStream) {
  copy_peer(pCopy, Form::kAsync, hStream);
}

}  // namespace sim
