// Memsets. Even the forms without a stream return at once, unless they write pinned memory.
#include "api/call.h"
#include "model/capture.h"

namespace sim {
namespace {

WorkPtr set_async(const Memset& set, CUstream stream) {
  if (!set.width || !set.height) return nullptr;
  require(!address_space().is_pageable(set.dst) && set.dst % set.elementSize == 0);
  require(set.height == 1 || set.pitch >= set.width * set.elementSize);
  return submit(*stream_for_work(stream), set);
}

void set_sync(const Memset& set) {
  WorkPtr work = set_async(set, nullptr);
  MappingPtr mapping = address_space().find(set.dst);
  if (work && mapping && mapping->kind == Mapping::Kind::kPinned) wait_for(work);
}

Memset rows(CUdeviceptr address, size_t pitch, auto value, size_t width, size_t height) {
  return {address, pitch, value, sizeof value, width, height};
}

Memset row(CUdeviceptr address, auto value, size_t count) {
  return rows(address, 0, value, count, 1);
}

}  // namespace

SIM_STREAM_CALL(cuMemsetD8_v2, _ptds, dstDevice, uc, N) { set_sync(row(dstDevice, uc, N)); }

SIM_STREAM_CALL(cuMemsetD16_v2, _ptds, dstDevice, us, N) { set_sync(row(dstDevice, us, N)); }

SIM_STREAM_CALL(cuMemsetD32_v2, _ptds, dstDevice, ui, N) { set_sync(row(dstDevice, ui, N)); }

SIM_STREAM_CALL(cuMemsetD2D8_v2, _ptds, dstDevice, dstPitch, uc, Width, Height) {
  set_sync(rows(dstDevice, dstPitch, uc, Width, Height));
}

SIM_STREAM_CALL(cuMemsetD8Async, _ptsz, dstDevice, uc, N, hStream) {
  set_async(row(dstDevice, uc, N), hStream);
}

SIM_STREAM_CALL(cuMemsetD16Async, _ptsz, dstDevice, us, N, hStream) {
  set_async(row(dstDevice, us, N), hStream);
}

SIM_STREAM_CALL(cuMemsetD32Async, _ptsz, dstDevice, ui, N, hStream) {
  set_async(row(dstDevice, ui, N), hStream);
}

SIM_STREAM_CALL(cuMemsetD2D8Async, _ptsz, dstDevice, dstPitch, uc, Width, Height, hStream) {
  set_async(rows(dstDevice, dstPitch, uc, Width, Height), hStream);
}

SIM_STREAM_CALL(cuMemsetD2D16_v2, _ptds, dstDevice, dstPitch, us, Width, Height) {
  set_sync(rows(dstDevice, dstPitch, us, Width, Height));
}

SIM_STREAM_CALL(cuMemsetD2D16Async, _ptsz, dstDevice, dstPitch, us, Width, Height, hStream) {
  set_async(rows(dstDevice, dstPitch, us, Width, Height), hStream);
}

SIM_STREAM_CALL(cuMemsetD2D32_v2, _ptds, dstDevice, dstPitch, ui, Width, Height) {
  set_sync(rows(dstDevice, dstPitch, ui, Width, Height));
}

SIM_STREAM_CALL(cuMemsetD2D32Async, _ptsz, dstDevice, dstPitch, ui, Width, Height, hStream) {
  set_async(rows(dstDevice, dstPitch, ui, Width, Height), hStream);
}

}  // namespace sim
