// Streams, captures, waits and contexts.
#include "gpu/managed/charges.h"
#include "gpu/pager/unpaged_memory.h"
#include "intercept/call.h"
#include "intercept/graphs/executables.h"
#include "intercept/ipc/sender.h"
#include "intercept/operands/pinned_tables.h"
#include "intercept/operands/pointer_tables.h"

namespace oversub {
namespace {

void add_captures(Handlers& handlers) {
  const auto begin = [](Call& call, auto&) {
    const OwnCalls own;
    // A capture may hold the program's first allocation, and is no place to make a pager in.
    GpuRegistry::instance().open(call.context);
    Fences::begin_capture();
    pagers().for_each([](Pager& pager) { pager.fences().mark_all(); });
    call.at_exit = [](CUresult& result) {
      if (result != CUDA_SUCCESS) Fences::end_capture();
    };
  };
  OVERSUB_ON_BOTH(kAlways, cuStreamBeginCapture, _ptsz, begin);
  OVERSUB_ON_BOTH(kAlways, cuStreamBeginCapture_v2, _ptsz, begin);
  OVERSUB_ON_BOTH(kAlways, cuStreamBeginCaptureToGraph, _ptsz, begin);
  OVERSUB_ON_BOTH(kAlways, cuStreamBeginRecaptureToGraph, _ptsz, begin);

  // Some errors end the capture and some do not.
  const auto end = [](Call& call, auto& params) {
    if (!call.is_capturing(params.hStream)) return;
    call.at_exit = [&call, stream = params.hStream](CUresult&) {
      if (!call.is_capturing(stream)) Fences::end_capture();
    };
  };
  OVERSUB_ON_BOTH(kAlways, cuStreamEndCapture, _ptsz, end);
}

void add_memory_operations(Handlers& handlers) {
  const auto single = [](Call& call, auto& params) {
    call.operands.add_range({params.addr, sizeof params.value});
    if (!call.use(params.stream)) params.addr = 0;
  };
  const auto write_pointer = [](Call& call, auto& params) {
    if (!call.is_capturing(params.stream)) {
      const auto value = reinterpret_cast<CUdeviceptr>(&params.value);
      PointerTables::instance().note_copy({params.addr, sizeof params.value}, value);
    }
    call.operands.add_range({params.addr, sizeof params.value});
    if (!call.use(params.stream)) params.addr = 0;
  };
  OVERSUB_ON_BOTH(kWork, cuStreamWaitValue32, _ptsz, single);
  OVERSUB_ON_BOTH(kWork, cuStreamWaitValue64, _ptsz, single);
  OVERSUB_ON_BOTH(kWork, cuStreamWriteValue32, _ptsz, single);
  OVERSUB_ON_BOTH(kWork, cuStreamWriteValue64, _ptsz, write_pointer);
  OVERSUB_ON_BOTH(kWork, cuStreamWaitValue32_v2, _ptsz, single);
  OVERSUB_ON_BOTH(kWork, cuStreamWaitValue64_v2, _ptsz, single);
  OVERSUB_ON_BOTH(kWork, cuStreamWriteValue32_v2, _ptsz, single);
  OVERSUB_ON_BOTH(kWork, cuStreamWriteValue64_v2, _ptsz, write_pointer);

  const auto batch = [](Call& call, auto& params) {
    for (const CUstreamBatchMemOpParams& each : std::span(params.paramArray, params.count)) {
      call.operands.add_range({each.waitValue.address, 8});  // Where a write has its address too.
    }
    if (!call.use(params.stream)) params.count = 0;
  };
  OVERSUB_ON_BOTH(kWork, cuStreamBatchMemOp, _ptsz, batch);
  OVERSUB_ON_BOTH(kWork, cuStreamBatchMemOp_v2, _ptsz, batch);
}

// Calls by which a program learns that earlier work is done. After a cancelled launch, it would go
// on to read results that were never computed.
void add_waits(Handlers& handlers) {
#define OVERSUB_WAIT(name) handlers.add_wait(CUPTI_DRIVER_TRACE_CBID_##name)
#define OVERSUB_WAIT_BOTH(name, suffix) OVERSUB_WAIT(name), OVERSUB_WAIT(name##suffix)
  OVERSUB_WAIT_BOTH(cuCtxSynchronize, _v2);
  OVERSUB_WAIT_BOTH(cuStreamSynchronize, _ptsz);
  OVERSUB_WAIT_BOTH(cuStreamQuery, _ptsz);
  OVERSUB_WAIT(cuEventSynchronize);
  OVERSUB_WAIT(cuEventQuery);
  OVERSUB_WAIT_BOTH(cuEventElapsedTime, _v2);
  OVERSUB_WAIT_BOTH(cuMemcpyAtoH_v2, _ptds);
  OVERSUB_WAIT_BOTH(cuMemcpyAtoHAsync_v2, _ptsz);

  // They go through `use` so that a free waits for them too.
  const auto host_function = [](Call& call, auto& params) {
    if (!call.use(params.hStream)) params.fn = [](void*) {};
  };
  const auto callback = [](Call& call, auto& params) {
    if (!call.use(params.hStream)) params.callback = [](CUstream, CUresult, void*) {};
  };
  const auto signal = [](Call& call, auto& params) {
    if (!call.use(params.stream)) params.numExtSems = 0;
  };
  OVERSUB_ON_BOTH(kWork, cuLaunchHostFunc, _ptsz, host_function);
  OVERSUB_ON_BOTH(kWork, cuLaunchHostFunc_v2, _ptsz, host_function);
  OVERSUB_ON_BOTH(kWork, cuStreamAddCallback, _ptsz, callback);
  OVERSUB_ON_BOTH(kWork, cuSignalExternalSemaphoresAsync, _ptsz, signal);
}

void close_context(Call& call, CUcontext context) {
  forget_kernels();
  if (!context) return;
  call.at_exit = [context](CUresult& result) {
    if (result == CUDA_SUCCESS) managed::Charges::instance().refund_context(context);
  };
  const OwnCalls own;
  Executables::instance().remove_all_of(context);
  UnpagedMemory::instance().remove_all_of(context);
  PinnedTables::instance().remove_all_of(device_of(context));  // Some goes with the context.
  pagers().for_each([&](Pager& pager) {
    if (pager.gpu().context() != context) pager.fences().retire_all(context);
  });
  if (!GpuRegistry::instance().serves(context)) return;
  const Pager* closing = pagers().of_context(context);
  // Other GPUs' tables stay, and what is left of this one's is overwritten before it is used.
  const Extent gone =
      closing && pagers().several() ? closing->table().arena() : Extent{0, ~Bytes{0}};
  if (closing) ipc::Sender::instance().withdraw(closing->table().arena());
  const InContext current(context);
  GpuRegistry::instance().close(context);
  call.pager = nullptr;
  PointerTables::instance().release(gone);
}

void add_contexts(Handlers& handlers) {
  const auto destroy = [](Call& call, auto& params) { close_context(call, params.ctx); };
  const auto reset = [](Call& call, auto& params) {
    close_context(call, primary_context(params.dev));
  };
  OVERSUB_ON(kAlways, cuCtxDestroy_v2, destroy);
  OVERSUB_ON(kAlways, cuDevicePrimaryCtxReset, reset);
  OVERSUB_ON(kAlways, cuDevicePrimaryCtxReset_v2, reset);
}

}  // namespace

void add_stream_handlers(Handlers& handlers) {
  const auto destroy = [](Call&, auto& params) {
    pagers().for_each([&](Pager& pager) { pager.fences().retire(params.hStream); });
  };
  OVERSUB_ON(kPaged, cuStreamDestroy, destroy);
  OVERSUB_ON(kPaged, cuStreamDestroy_v2, destroy);

  add_waits(handlers);
  add_captures(handlers);
  add_context_handlers(handlers);
  add_memory_operations(handlers);
  add_contexts(handlers);
}

}  // namespace oversub
