#include "api/call.h"
#include "model/capture.h"
#include "model/counters.h"

// The header turns this name into its second form.
#undef cuEventElapsedTime

namespace sim {
namespace {

void record_event(CUevent event_handle, CUstream stream_handle) {
  auto event = object<Event>(event_handle);
  auto stream = stream_for_work(stream_handle);
  require(event->owner == stream->owner, CUDA_ERROR_INVALID_HANDLE);
  ++counters().event_records;
  event->capture = stream->capture;
  event->frontier = stream->frontier;
  event->marker = stream->capture ? nullptr : stream->enqueue("an event", nullptr);
}

std::shared_ptr<Event> observable_event(CUevent handle) {
  auto event = object<Event>(handle);
  require_healthy(*event->owner);
  if (event->capture) event->capture->invalidate(CUDA_ERROR_CAPTURED_EVENT);
  refuse_if_unsafe();
  return event;
}

}  // namespace

SIM_CALL(cuEventCreate, kContext, phEvent, Flags) {
  auto event = std::make_shared<Event>();
  event->owner = &current_context();
  event->flags = Flags;
  out(phEvent) = publish<CUevent>(event);
}

SIM_CALL(cuEventDestroy_v2, kInit, hEvent) { withdraw(*object<Event>(hEvent)); }

SIM_STREAM_CALL(cuEventRecord, _ptsz, hEvent, hStream) { record_event(hEvent, hStream); }

SIM_STREAM_CALL(cuEventRecordWithFlags, _ptsz, hEvent, hStream, flags) {
  if (flags) not_modelled("external event nodes");
  record_event(hEvent, hStream);
}

SIM_CALL(cuEventQuery, kInit, hEvent) {
  auto event = observable_event(hEvent);
  require(!event->marker || event->marker->done, CUDA_ERROR_NOT_READY);
}

SIM_CALL(cuEventElapsedTime, kInit, pMilliseconds, hStart, hEnd) {
  auto start = observable_event(hStart), end = observable_event(hEnd);
  require(start->marker && end->marker && !((start->flags | end->flags) & CU_EVENT_DISABLE_TIMING),
          CUDA_ERROR_INVALID_HANDLE);
  require(start->marker->done && end->marker->done, CUDA_ERROR_NOT_READY);
  using Milliseconds = std::chrono::duration<float, std::milli>;
  const Work &first = *start->marker, &last = *end->marker;
  out(pMilliseconds) =
      options().bus_speed ? 1e3 * (last.weighted_bytes - first.weighted_bytes) / options().bus_speed
                          : Milliseconds(last.done_at - first.done_at).count();
}

SIM_CALL_SINCE(12080, cuEventElapsedTime_v2, kInit, pMilliseconds, hStart, hEnd) {
  cuEventElapsedTime_body(pMilliseconds, hStart, hEnd);
}

SIM_CALL(cuEventSynchronize, kInit, hEvent) {
  auto event = observable_event(hEvent);
  if (event->marker) wait_for(event->marker);
  require_healthy(*event->owner);
}

}  // namespace sim
