// Streams, captures, waits and contexts.
#include "hook/call.h"
#include "hook/ipc_sender.h"
#include "hook/pinned_tables.h"
#include "hook/pointer_tables.h"
#include "managed/charges.h"

namespace oversub {
namespace {

void add_captures(Handlers& handlers) {
  const auto begin = [](Call& call, auto&) {
    const OwnCalls own;
    // A capture may hold the program's first allocation, and is no place to make a pager in.
    Session::instance().open(call.context);
    Fences::begin_capture();
    pagers().for_each_kept_alive([](Pager& pager) { pager.fences().mark_all(); });
    call.at_exit = [](CUresult& result) {
      if (result != CUDA_SUCCESS) Fences::end_capture();
    };
  };
  OVERSUB_ON_BOTH(kAlways, cuStreamBeginCapture, _ptsz, begin);
  OVERSUB_ON_BOTH(kAlways, cuStreamBeginCapture_v2, _ptsz, begin);
  OVERSUB_ON_BOTH(kAlways, cuStreamBeginCaptureToGraph, _ptsz, begin);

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
  OVERSUB_ON_BOTH(kWork, cuStreamWaitValue32, _ptsz, single);
  OVERSUB_ON_BOTH(kWork, cuStreamWaitValue64, _ptsz, single);
  OVERSUB_ON_BOTH(kWork, cuStreamWriteValue32, _ptsz, single);
  OVERSUB_ON_BOTH(kWork, cuStreamWriteValue64, _ptsz, single);
  OVERSUB_ON_BOTH(kWork, cuStreamWaitValue32_v2, _ptsz, single);
  OVERSUB_ON_BOTH(kWork, cuStreamWaitValue64_v2, _ptsz, single);
  OVERSUB_ON_BOTH(kWork, cuStreamWriteValue32_v2, _ptsz, single);
  OVERSUB_ON_BOTH(kWork, cuStreamWriteValue64_v2, _ptsz, single);

  const auto batch = [](Call& call, auto& params) {
    for (const CUstreamBatchMemOpParams& each : std::span(params.paramArray, params.count)) {
      call.operands.add_range({each.waitValue.address, 8});  // Where a write has its address too.
    }
    if (!call.use(params.stream)) params.count = 0;
  };
  OVERSUB_ON_BOTH(kWork, cuStreamBatchMemOp, _ptsz, batch);
  OVERSUB_ON_BOTH(kWork, cuStreamBatchMemOp_v2, _ptsz, batch);
}

void close_context(Call& call, CUcontext context) {
  forget_kernels();
  if (!context) return;
  call.at_exit = [context](CUresult& result) {
    if (result == CUDA_SUCCESS) managed::Charges::instance().refund_context(context);
  };
  const OwnCalls own;
  PinnedTables::instance().remove_all_of(device_of(context));  // Some goes with the context.
  pagers().for_each_kept_alive([&](Pager& pager) {
    if (pager.gpu().context() != context) pager.fences().retire_all(context);
  });
  if (!Session::instance().serves(context)) return;
  const Pager* closing = pagers().of_context(context);
  // Other GPUs' tables stay, and what is left of this one's is overwritten before it is used.
  const Extent gone =
      closing && pagers().several() ? closing->table().arena() : Extent{0, ~Bytes{0}};
  if (closing) ipc::Sender::instance().withdraw(closing->table().arena());
  const InContext current(context);
  Session::instance().close(context);
  call.pager = nullptr;
  PointerTables::instance().forget(gone);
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
    pagers().for_each_kept_alive([&](Pager& pager) { pager.fences().retire(params.hStream); });
  };
  OVERSUB_ON(kPaged, cuStreamDestroy, destroy);
  OVERSUB_ON(kPaged, cuStreamDestroy_v2, destroy);

  for (const auto id :
       {CUPTI_DRIVER_TRACE_CBID_cuCtxSynchronize, CUPTI_DRIVER_TRACE_CBID_cuCtxSynchronize_v2,
        CUPTI_DRIVER_TRACE_CBID_cuStreamSynchronize,
        CUPTI_DRIVER_TRACE_CBID_cuStreamSynchronize_ptsz, CUPTI_DRIVER_TRACE_CBID_cuStreamQuery,
        CUPTI_DRIVER_TRACE_CBID_cuStreamQuery_ptsz, CUPTI_DRIVER_TRACE_CBID_cuEventSynchronize,
        CUPTI_DRIVER_TRACE_CBID_cuEventQuery}) {
    handlers.add_wait(id);
  }
  // It would read results that were never computed.
  const auto host_function = [](Call&, auto& params) {
    if (Session::instance().poisoned() != CUDA_SUCCESS) params.fn = nullptr;
  };
  OVERSUB_ON_BOTH(kWork, cuLaunchHostFunc, _ptsz, host_function);
  add_captures(handlers);
  add_context_handlers(handlers);
  add_memory_operations(handlers);
  add_contexts(handlers);
}

}  // namespace oversub
