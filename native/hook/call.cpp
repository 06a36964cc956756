#include "hook/call.h"

#include <pthread.h>

#include "common/fast_thread_local.h"
#include "hook/crossing.h"

namespace oversub {

Call& Call::current() {
  OVERSUB_FAST_THREAD_LOCAL static Call* call = nullptr;
  if (call) return *call;
  static const pthread_key_t key = [] {
    pthread_key_t made;
    pthread_key_create(&made, [](void*) { delete std::exchange(call, nullptr); });
    return made;
  }();
  call = new Call;
  pthread_setspecific(key, call);
  return *call;
}

void Call::enter(CUcontext current_context, bool per_thread_default) {
  context = current_context;
  per_thread_default_ = per_thread_default;
  pager = pagers().first();
  if (pagers().several()) [[unlikely]] {
    if (Pager* own = pagers().of_context(context)) pager = own;
  }
  if (pager) operands.begin(*pager);
}

void Call::leave(CUresult& result) {
  if (answer_) result = *std::exchange(answer_, std::nullopt);
  finish_use(result);
  if (at_exit) std::exchange(at_exit, nullptr)(result);
  host_claim.reset();
}

CUstream Call::stream(CUstream handle) const {
  if (handle) return handle;
  return per_thread_default_ ? CU_STREAM_PER_THREAD : CU_STREAM_LEGACY;
}

bool Call::is_capturing(CUstream handle) const {
  if (!Fences::capturing()) return false;
  CUstreamCaptureStatus status = CU_STREAM_CAPTURE_STATUS_NONE;
  driver().cuStreamIsCapturing(stream(handle), &status);
  return status != CU_STREAM_CAPTURE_STATUS_NONE;
}

bool Call::use(CUstream handle) {
  Session& session = Session::instance();
  crossing().launched = true;
  if (refused_bytes > 0) {
    answer(CUDA_SUCCESS);
    return false;
  }
  if (session.poisoned() == CUDA_SUCCESS) {
    // Captured work does not run now. Its graph names the operands when it is launched.
    if (is_capturing(handle)) {
      for (const Operand& operand : operands.list()) {
        const CUdeviceptr address = operand.extent.address;
        if (Pager* owner = pagers().at(address)) owner->note_graph_use(address);
      }
      return operands.of_launch() || keep_operands();
    }
    try {
      spans_gpus() ? pin_on_each_gpu(stream(handle)) : pin(stream(handle));
      return true;
    } catch (const PagingError& error) {
      finish_use(error.status);
      if (guarded && error.oversized > 0) {
        refused_bytes = error.oversized;
        answer(CUDA_SUCCESS);
        return false;
      }
      if (error.status == CUDA_ERROR_ILLEGAL_ADDRESS) session.explain_fault();
      session.poison(error.what(), error.status);
    }
  }
  answer(session.poisoned());
  return false;
}

void Call::pin(CUstream stream) {
  const std::tuple key(pager->fences().generation(), context, stream);
  if (key != stream_key_) {
    lease_.stream = &pager->fences().timeline(context, stream);
    stream_key_ = key;
  }
  if (pager->acquire_if_calm(lease_)) {
    operands.revive_pooled_blocks();
    operands.put_off();
  } else if (!operands.list().empty()) {
    pager->acquire(operands.list(), lease_);
  }
  timeline_ = lease_.stream;
}

// All threads go through the pagers in one order, so no two hold pins that the other waits for.
void Call::pin_on_each_gpu(CUstream stream) {
  const std::vector<Operand>& list = operands.list();
  pagers().for_each([&](Pager& each) {
    if (&each == pager && each.gpu().context() == context) return pin(stream);
    const auto is_here = [&](const Operand& operand) {
      return each.table().covers(operand.extent.address);
    };
    // Following another context costs an event for each call.
    if (std::ranges::none_of(list, is_here)) return;
    Lease lease{.stream = &each.fences().timeline(context, stream)};
    each.acquire(list, lease);
    visits_.push_back({&each, std::move(lease)});
  });
}

bool Call::keep_operands() try {
  const OwnCalls own;
  for (const Operand& operand : operands.list()) {
    if (Pager* owner = pagers().at(operand.extent.address)) owner->keep(operand.extent);
  }
  return true;
} catch (const PagingError& error) {
  Session::instance().poison(error.what(), error.status);
  answer(error.status);
  return false;
}

void Call::finish_use(CUresult result) {
  Timeline* timeline = std::exchange(timeline_, nullptr);
  if (timeline) pager->release(lease_, result == CUDA_SUCCESS ? timeline : nullptr);
  for (; !visits_.empty(); visits_.pop_back()) {
    auto& [visited, lease] = visits_.back();
    visited->release(lease, result == CUDA_SUCCESS ? lease.stream : nullptr);
  }
}

}  // namespace oversub
