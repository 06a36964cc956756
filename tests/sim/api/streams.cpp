#include "api/call.h"
#include "model/capture.h"

namespace sim {
namespace {

CUstream create_stream(unsigned flags) {
  require(flags <= CU_STREAM_NON_BLOCKING);
  return publish<CUstream>(std::make_shared<Stream>(current_context(), flags));
}

std::shared_ptr<Stream> stream_for_word(CUstream handle, CUdeviceptr address) {
  auto stream = stream_for_work(handle);
  if (stream->capture) not_modelled("stream memory operations in graphs");
  require(address % 4 == 0 && address_space().find(address));
  return stream;
}

bool satisfies(uint32_t word, uint32_t value, unsigned condition) {
  switch (condition) {
    case CU_STREAM_WAIT_VALUE_GEQ:
      return int32_t(word - value) >= 0;
    case CU_STREAM_WAIT_VALUE_EQ:
      return word == value;
    case CU_STREAM_WAIT_VALUE_AND:
      return word & value;
    default:
      return ~(word | value);
  }
}

}  // namespace

SIM_CALL(cuStreamCreate, kContext, phStream, Flags) { out(phStream) = create_stream(Flags); }

SIM_CALL(cuStreamCreateWithPriority, kContext, phStream, flags, priority) {
  out(phStream) = create_stream(flags);
}

SIM_CALL(cuStreamDestroy_v2, kInit, hStream) { withdraw(*object<Stream>(hStream)); }

SIM_STREAM_CALL(cuStreamGetId, _ptsz, hStream, streamId) { out(streamId) = stream_of(hStream)->id; }

SIM_STREAM_CALL(cuStreamGetFlags, _ptsz, hStream, flags) { out(flags) = stream_of(hStream)->flags; }

SIM_STREAM_CALL(cuStreamGetCtx, _ptsz, hStream, pctx) {
  out(pctx) = reinterpret_cast<CUcontext>(stream_of(hStream)->owner);
}

SIM_STREAM_CALL(cuStreamQuery, _ptsz, hStream) {
  auto stream = uncaptured_stream(hStream);
  refuse_if_unsafe();
  require(stream->outstanding().empty(), CUDA_ERROR_NOT_READY);
}

SIM_STREAM_CALL(cuStreamSynchronize, _ptsz, hStream) {
  auto stream = uncaptured_stream(hStream);
  refuse_if_unsafe();
  synchronize(*stream);
}

SIM_STREAM_CALL(cuStreamWaitEvent, _ptsz, hStream, hEvent, Flags) {
  if (Flags) not_modelled("external event nodes");
  auto stream = stream_for_work(hStream);
  auto event = object<Event>(hEvent);
  if (stream->capture || event->capture) {
    wait_in_capture(stream, *event);
  } else if (event->marker) {
    stream->enqueue("a wait", nullptr, event->marker);
  }
}

SIM_STREAM_CALL(cuStreamWaitValue32_v2, _ptsz, stream, addr, value, flags) {
  require(flags <= CU_STREAM_WAIT_VALUE_NOR);
  stream_for_word(stream, addr)->enqueue("a wait for a value", [=](Access& memory) {
    memory.spin_until([&] { return satisfies(memory.load<uint32_t>(addr), value, flags); });
  });
}

SIM_STREAM_CALL(cuStreamWriteValue32_v2, _ptsz, stream, addr, value, flags) {
  stream_for_word(stream, addr)->enqueue("a write of a value", [=](Access& memory) {
    memory.store(addr, value);
  });
}

SIM_STREAM_CALL(cuStreamAddCallback, _ptsz, hStream, callback, userData, flags) {
  require(callback && !flags);
  uncaptured_stream(hStream)->enqueue("a callback",
                                      [=](Access&) { callback(hStream, CUDA_SUCCESS, userData); });
}

SIM_CALL(cuLaunchHostFunc_v2, kContext, hStream, fn, userData, syncMode) {
  require(fn);
  submit(*stream_for_work(hStream), HostCall{fn, userData});
}

SIM_STREAM_CALL(cuLaunchHostFunc, _ptsz, hStream, fn, userData) {
  require(fn);
  submit(*stream_for_work(hStream), HostCall{fn, userData});
}

}  // namespace sim
