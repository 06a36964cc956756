// Records copies, memsets and waits, with how long each held up the program.
#include "intercept/call.h"
#include "observe/call_recorder/observers.h"
#include "observe/call_recorder/records.h"
#include "observe/call_recorder/timers.h"

namespace oversub::call_recorder {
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

bool is_copy(const Work& work) {
  return work.kind == Work::Kind::kCopy || work.kind == Work::Kind::kMemset;
}

void copy_entered(const ObservedCall&, const void*) {
  if (is_copy(Call::current().work)) t_entered = Clock::now();
}

void copy_left(const ObservedCall& call, const void*) {
  const Work& work = Call::current().work;
  if (!is_copy(work) || call.result != CUDA_SUCCESS) return;
  const auto [target, source] = work.extents;
  const bool is_memset = work.kind == Work::Kind::kMemset;
  if (is_memset && work.is_strided) return;  // It would be replayed as filling all that it spans.
  const Bytes size = is_memset ? target.size : std::min(target.size, source.size);
  if (size == 0 || !is_recording() || is_captured(work.stream)) return;

  const std::uint64_t duration = time_in_call();
  // A small upload returns as soon as it is in that buffer.
  constexpr Bytes kLargestBuffered = 64 * kKiB;
  const bool on_gpu =
      work.target_side == Work::Side::kDevice && work.source_side == Work::Side::kDevice;
  const bool waits = !is_memset && !on_gpu &&
                     (!work.is_async || is_pageable(target.address) ||
                      (size > kLargestBuffered && is_pageable(source.address)));
  write(Copy{target.address, source.address, size, reinterpret_cast<std::uint64_t>(work.stream),
             duration, waits, device_of(call.context)});
  if (waits) Timers::instance().collect();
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
  hook::observe_work({copy_entered, copy_left, 0});
  observe_waits();
}

}  // namespace oversub::call_recorder
