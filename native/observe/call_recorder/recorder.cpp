#include "observe/call_recorder/recorder.h"

#include <utility>

#include "gpu/pagers.h"
#include "observe/call_recorder/observers.h"
#include "observe/call_recorder/records.h"
#include "observe/call_recorder/timers.h"
#include "observe/trace/trace.h"

namespace oversub::tune {
namespace {

using hook::ObservedCall;

constinit std::atomic<int> g_captures{0};
constinit thread_local bool t_was_capturing = false;

void describe_memory(CUdevice device) {
  int kilohertz = 0, bits = 0;
  driver().cuDeviceGetAttribute(&kilohertz, CU_DEVICE_ATTRIBUTE_MEMORY_CLOCK_RATE, device);
  driver().cuDeviceGetAttribute(&bits, CU_DEVICE_ATTRIBUTE_GLOBAL_MEMORY_BUS_WIDTH, device);
  // Two transfers a cycle.
  trace::describe("gpu." + std::to_string(device) + ".memory_speed",
                  std::to_string(std::int64_t{kilohertz} * 1000 * 2 * bits / 8));
}

void observe_captures() {
  const auto begin = [](const ObservedCall&, const auto&) { ++g_captures; };
  const auto begun = [](const ObservedCall& call, const auto&) {
    if (call.result != CUDA_SUCCESS) --g_captures;
  };
  OVERSUB_OBSERVE_BOTH(cuStreamBeginCapture, _ptsz, begin, begun);
  OVERSUB_OBSERVE_BOTH(cuStreamBeginCapture_v2, _ptsz, begin, begun);
  OVERSUB_OBSERVE_BOTH(cuStreamBeginCaptureToGraph, _ptsz, begin, begun);

  // Some errors end the capture and some do not.
  const auto end = [](const ObservedCall& call, const auto& params) {
    t_was_capturing = is_captured(stream_of(call, params.hStream));
  };
  const auto ended = [](const ObservedCall& call, const auto& params) {
    if (t_was_capturing && !is_captured(stream_of(call, params.hStream))) --g_captures;
  };
  OVERSUB_OBSERVE_BOTH(cuStreamEndCapture, _ptsz, end, ended);
}

void observe_contexts() {
  const auto forget = [](const ObservedCall&, const void*) { Timers::instance().forget_events(); };
  for (const auto id :
       {CUPTI_DRIVER_TRACE_CBID_cuCtxDestroy_v2, CUPTI_DRIVER_TRACE_CBID_cuDevicePrimaryCtxRelease,
        CUPTI_DRIVER_TRACE_CBID_cuDevicePrimaryCtxRelease_v2,
        CUPTI_DRIVER_TRACE_CBID_cuDevicePrimaryCtxReset,
        CUPTI_DRIVER_TRACE_CBID_cuDevicePrimaryCtxReset_v2}) {
    hook::observe(id, {forget, nullptr, 0});
  }
}

}  // namespace

bool is_anything_captured() { return g_captures.load(std::memory_order_relaxed) > 0; }

bool is_captured(CUstream stream) {
  if (!is_anything_captured()) return false;
  CUstreamCaptureStatus status = CU_STREAM_CAPTURE_STATUS_NONE;
  driver().cuStreamIsCapturing(stream, &status);
  return status != CU_STREAM_CAPTURE_STATUS_NONE;
}

int device_of(CUcontext context) {
  const Pager* pager = pagers().of_context(context);
  CUdevice device = pager ? pager->gpu().device() : 0;
  if (!pager) driver().cuCtxGetDevice(&device);
  static std::atomic<std::uint64_t> described{0};
  const std::uint64_t bit = std::uint64_t{1} << device % 64;
  if (!(described & bit) && !(described.fetch_or(bit) & bit)) describe_memory(device);
  return device;
}

void start_recording() {
  static std::atomic<bool> started{false};
  if (!trace::on() || started.exchange(true)) return;
  trace::describe("calls.version", kVersion);
  observe_captures();
  observe_contexts();
  observe_launches();
  observe_copies_and_waits();
}

}  // namespace oversub::tune
