#include "api/call.h"
#include "model/capture.h"

namespace sim {
namespace {

void report_capture(CUstream handle, CUstreamCaptureStatus* status, cuuint64_t* id) {
  auto stream = stream_of(handle);
  require(!implicit_capture(*stream), CUDA_ERROR_STREAM_CAPTURE_IMPLICIT);
  out(status) = !stream->capture           ? CU_STREAM_CAPTURE_STATUS_NONE
                : stream->capture->invalid ? CU_STREAM_CAPTURE_STATUS_INVALIDATED
                                           : CU_STREAM_CAPTURE_STATUS_ACTIVE;
  if (id && stream->capture) *id = stream->capture->id;
}

}  // namespace

SIM_CALL(cuThreadExchangeStreamCaptureMode, kInit, mode) {
  require(out(mode) <= CU_STREAM_CAPTURE_MODE_RELAXED);
  std::swap(*mode, thread_state.capture_mode);
}

SIM_STREAM_CALL(cuStreamBeginCapture_v2, _ptsz, hStream, mode) {
  require(mode <= CU_STREAM_CAPTURE_MODE_RELAXED);
  begin_capture(stream_of(hStream), mode);
}

// The capture gives a new graph, and `hGraph` is left as it is.
SIM_CALL(cuStreamBeginRecaptureToGraph, kContext, hStream, mode, hGraph, callbackFunc, userData) {
  require(mode <= CU_STREAM_CAPTURE_MODE_RELAXED && hGraph);
  begin_capture(stream_of(hStream), mode);
}

SIM_STREAM_CALL(cuStreamEndCapture, _ptsz, hStream, phGraph) {
  out(phGraph) = nullptr;
  *phGraph = publish<CUgraph>(end_capture(*stream_of(hStream)));
}

SIM_STREAM_CALL(cuStreamIsCapturing, _ptsz, hStream, captureStatus) {
  report_capture(hStream, captureStatus, nullptr);
}

SIM_STREAM_CALL(cuStreamGetCaptureInfo_v2, _ptsz, hStream, captureStatus_out, id_out, graph_out,
                dependencies_out, numDependencies_out) {
  if (graph_out || dependencies_out || numDependencies_out) not_modelled("graphs under capture");
  report_capture(hStream, captureStatus_out, id_out);
}

}  // namespace sim
