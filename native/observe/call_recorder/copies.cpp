// Records copies, memsets and waits, with how long each held up the program.
#include "intercept/call.h"
#include "intercept/operands/copy_extents.h"
#include "observe/call_recorder/observers.h"
#include "observe/call_recorder/records.h"
#include "observe/call_recorder/timers.h"

namespace oversub::tune {
namespace {

using hook::ObservedCall;

constinit thread_local Instant t_entered{};

constexpr auto note_entry = [](const ObservedCall&, const auto&) { t_entered = Clock::now(); };

std::uint64_t time_in_call() { return std::chrono::nanoseconds(since(t_entered)).count(); }

// The driver copies such memory through a buffer of its own, and the call waits for that.
bool is_pageable(CUdeviceptr address) {
  if (Pager* pager = Call::current().pager; pager && pager->table().covers(address)) return false;
  unsigned type = 0;
  return driver().cuPointerGetAttribute(&type, CU_POINTER_ATTRIBUTE_MEMORY_TYPE, address) ==
         CUDA_ERROR_INVALID_VALUE;
}

template <class Params>
void record_copy(const ObservedCall& call, const Params& params, CUdeviceptr target,
                 CUdeviceptr source, Bytes size) {
  constexpr bool is_ordered = requires { params.hStream; };
  constexpr bool on_gpu = requires { params.dstDevice, params.srcDevice; };
  CUstream stream = nullptr;
  if constexpr (is_ordered) stream = params.hStream;
  stream = stream_of(call, stream);
  if (call.result != CUDA_SUCCESS || size == 0 || !is_recording() || is_captured(stream)) return;

  const std::uint64_t duration = time_in_call();
  // A small upload returns as soon as it is in that buffer.
  constexpr Bytes kLargestBuffered = 64 * kKiB;
  const bool waits =
      source != 0 && !on_gpu &&
      (!is_ordered || is_pageable(target) || (size > kLargestBuffered && is_pageable(source)));
  write(Copy{target, source, size, reinterpret_cast<std::uint64_t>(stream), duration, waits,
             device_of(call.context)});
  if (waits) Timers::instance().collect();
}

void observe_copies() {
  const auto any = [](const ObservedCall& call, const auto& p) {
    record_copy(call, p, p.dst, p.src, p.ByteCount);
  };
  const auto up = [](const ObservedCall& call, const auto& p) {
    record_copy(call, p, p.dstDevice, reinterpret_cast<CUdeviceptr>(p.srcHost), p.ByteCount);
  };
  const auto down = [](const ObservedCall& call, const auto& p) {
    record_copy(call, p, reinterpret_cast<CUdeviceptr>(p.dstHost), p.srcDevice, p.ByteCount);
  };
  const auto across = [](const ObservedCall& call, const auto& p) {
    record_copy(call, p, p.dstDevice, p.srcDevice, p.ByteCount);
  };
  OVERSUB_OBSERVE_BOTH(cuMemcpy, _ptds, note_entry, any);
  OVERSUB_OBSERVE_BOTH(cuMemcpyAsync, _ptsz, note_entry, any);
  OVERSUB_OBSERVE_BOTH(cuMemcpyHtoD_v2, _ptds, note_entry, up);
  OVERSUB_OBSERVE_BOTH(cuMemcpyHtoDAsync_v2, _ptsz, note_entry, up);
  OVERSUB_OBSERVE_BOTH(cuMemcpyDtoH_v2, _ptds, note_entry, down);
  OVERSUB_OBSERVE_BOTH(cuMemcpyDtoHAsync_v2, _ptsz, note_entry, down);
  OVERSUB_OBSERVE_BOTH(cuMemcpyDtoD_v2, _ptds, note_entry, across);
  OVERSUB_OBSERVE_BOTH(cuMemcpyDtoDAsync_v2, _ptsz, note_entry, across);
  OVERSUB_OBSERVE_BOTH(cuMemcpyPeer, _ptds, note_entry, across);
  OVERSUB_OBSERVE_BOTH(cuMemcpyPeerAsync, _ptsz, note_entry, across);

  const auto block = [](const ObservedCall& call, const auto& p) {
    if (call.result != CUDA_SUCCESS) return;
    const auto [target, source] = extents_of(*p.pCopy);
    record_copy(call, p, target.address, source.address, std::min(target.size, source.size));
  };
  OVERSUB_OBSERVE_BOTH(cuMemcpy2D_v2, _ptds, note_entry, block);
  OVERSUB_OBSERVE_BOTH(cuMemcpy2DUnaligned_v2, _ptds, note_entry, block);
  OVERSUB_OBSERVE_BOTH(cuMemcpy2DAsync_v2, _ptsz, note_entry, block);
  OVERSUB_OBSERVE_BOTH(cuMemcpy3D_v2, _ptds, note_entry, block);
  OVERSUB_OBSERVE_BOTH(cuMemcpy3DAsync_v2, _ptsz, note_entry, block);
}

void observe_memsets() {
  const auto line_8 = [](const ObservedCall& call, const auto& p) {
    record_copy(call, p, p.dstDevice, 0, p.N);
  };
  const auto line_16 = [](const ObservedCall& call, const auto& p) {
    record_copy(call, p, p.dstDevice, 0, 2 * p.N);
  };
  const auto line_32 = [](const ObservedCall& call, const auto& p) {
    record_copy(call, p, p.dstDevice, 0, 4 * p.N);
  };
  OVERSUB_OBSERVE_BOTH(cuMemsetD8_v2, _ptds, note_entry, line_8);
  OVERSUB_OBSERVE_BOTH(cuMemsetD8Async, _ptsz, note_entry, line_8);
  OVERSUB_OBSERVE_BOTH(cuMemsetD16_v2, _ptds, note_entry, line_16);
  OVERSUB_OBSERVE_BOTH(cuMemsetD16Async, _ptsz, note_entry, line_16);
  OVERSUB_OBSERVE_BOTH(cuMemsetD32_v2, _ptds, note_entry, line_32);
  OVERSUB_OBSERVE_BOTH(cuMemsetD32Async, _ptsz, note_entry, line_32);
}

void record_wait(const ObservedCall& call, std::uint64_t stream) {
  if (call.result != CUDA_SUCCESS || !is_recording()) return;
  const std::uint64_t duration = time_in_call();
  write(Wait{stream, duration});
  Timers::instance().collect();
}

void observe_waits() {
  const auto for_stream = [](const ObservedCall& call, const auto& params) {
    record_wait(call, reinterpret_cast<std::uint64_t>(stream_of(call, params.hStream)));
  };
  OVERSUB_OBSERVE_BOTH(cuStreamSynchronize, _ptsz, note_entry, for_stream);

  const auto freed = [](const ObservedCall& call, const auto& params) {
    if (params.dptr) record_wait(call, Wait::kAllStreams);
  };
  OVERSUB_OBSERVE(cuMemFree_v2, note_entry, freed);

  const auto entered = [](const ObservedCall&, const void*) { t_entered = Clock::now(); };
  const auto for_all = [](const ObservedCall& call, const void*) {
    record_wait(call, Wait::kAllStreams);
  };
  for (const auto id :
       {CUPTI_DRIVER_TRACE_CBID_cuCtxSynchronize, CUPTI_DRIVER_TRACE_CBID_cuCtxSynchronize_v2,
        CUPTI_DRIVER_TRACE_CBID_cuEventSynchronize}) {
    hook::observe(id, {entered, for_all, 0});
  }
}

}  // namespace

void observe_copies_and_waits() {
  observe_copies();
  observe_memsets();
  observe_waits();
}

}  // namespace oversub::tune
