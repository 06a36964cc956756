#include "intercept/call.h"

#include <pthread.h>

#include "base/fast_thread_local.h"
#include "gpu/overflow_guard.h"
#include "intercept/hook.h"
#include "intercept/operands/graph_words.h"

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

// A call that needs only its own context's pager must not hold up the end of another context.
void Call::hand_over() {
  if (!visits_.empty() || at_exit) alive_.emplace();
}

void Call::take_back() {
  if (!pager || alive_ || pagers().find([&](const Pager& each) { return &each == pager; })) return;
  pager = nullptr;
  timeline_ = nullptr;
  lease_ = {};
  is_judged_ = false;
  launch_ = {};
}

void Call::leave(CUresult& result) {
  if (answer_) result = *std::exchange(answer_, std::nullopt);
  finish_use(result);
  if (at_exit) std::exchange(at_exit, nullptr)(result);
  host_claim.reset();
  alive_.reset();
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
  OverflowGuard& guard = overflow_guard();
  guard.launched = true;
  if (guard.oversized > 0) {
    answer(CUDA_ERROR_OUT_OF_MEMORY);
    return false;
  }
  if (refused_bytes > 0) {
    answer(CUDA_SUCCESS);
    return false;
  }
  if (failure::poisoned() == CUDA_SUCCESS) {
    // Captured work does not run now. Its graph names the operands when it is launched.
    if (is_capturing(handle)) {
      for (const Operand& operand : operands.list()) {
        const CUdeviceptr address = operand.extent.address;
        if (Pager* owner = pagers().at(address)) owner->note_graph_use(address);
      }
      note_graph_words(operands.words());
      return operands.of_launch() || keep_operands();
    }
    try {
      while (!(spans_gpus() ? pin_on_each_gpu(stream(handle)) : pin(stream(handle)))) {
        release(CUDA_ERROR_NOT_READY);
        operands.follow_tables();
      }
      return true;
    } catch (const PagingError& error) {
      finish_use(error.status);
      if (guarded && error.oversized > 0) {
        refused_bytes = error.oversized;
        answer(CUDA_SUCCESS);
        return false;
      }
      // With an error, so that the call stops, and caches no plan or graph that is half made.
      if (guard.guards_launches && error.oversized > 0) {
        guard.oversized = error.oversized;
        answer(CUDA_ERROR_OUT_OF_MEMORY);
        return false;
      }
      if (error.status == CUDA_ERROR_ILLEGAL_ADDRESS) hook::explain_fault();
      failure::poison(error.what(), error.status);
    }
  }
  answer(failure::poisoned());
  return false;
}

bool Call::acquire(Pager& owner, Lease& lease) {
  const std::vector<Operand>& list = operands.list();
  lease.places = operands.places();
  lease.kernel = operands.kernel();
  lease.tables_version = operands.tables_version();
  return (list.empty() && lease.places.empty()) || owner.acquire(list, lease);
}

bool Call::acquire_by_cost(CUstream stream) {
  lease_.is_cheap_for_users = lease_.builds_table = false;
  // Its events belong to the pager's context.
  if (!operands.of_launch() || context != pager->gpu().context()) return acquire(*pager, lease_);
  lease_.kernel = operands.kernel();
  pager->launch_costs().judge(launch_, operands.list(), operands.threads(), lease_);
  if (!acquire(*pager, lease_)) return false;
  pager->launch_costs().start(launch_, lease_, stream);
  is_judged_ = true;
  return true;
}

bool Call::pin(CUstream stream) {
  const std::tuple key(pager->fences().generation(), context, stream);
  if (key != stream_key_) {
    lease_.stream = &pager->fences().timeline(context, stream);
    stream_key_ = key;
  }
  if (pager->acquire_if_all_resident(lease_)) {
    operands.note_fast_use();
  } else if (!acquire_by_cost(stream)) {
    return false;
  }
  timeline_ = lease_.stream;
  return true;
}

// All threads go through the pagers in one order, so no two hold pins that the other waits for.
bool Call::pin_on_each_gpu(CUstream stream) {
  operands.link_across_gpus();
  const auto fails = [&](Pager& each) {
    if (&each == pager && each.gpu().context() == context) return !pin(stream);
    const auto is_here = [&](const Operand& operand) {
      return each.table().covers(operand.extent.address);
    };
    // Following another context costs an event for each call.
    if (std::ranges::none_of(operands.list(), is_here)) return false;
    Lease& lease = visits_.emplace_back(&each).lease;
    lease.stream = &each.fences().timeline(context, stream);
    try {
      return !acquire(each, lease);
    } catch (const PagingError&) {
      // Its context is being destroyed, so the call has stale addresses, as it would without us.
      if (pagers().of_device(each.gpu().device()) == &each) throw;
      return false;
    }
  };
  return !pagers().find(fails);
}

bool Call::keep_operands() try {
  const OwnCalls own;
  for (const Operand& operand : operands.list()) {
    if (Pager* owner = pagers().at(operand.extent.address)) owner->keep(operand.extent);
  }
  return true;
} catch (const PagingError& error) {
  failure::poison(error.what(), error.status);
  answer(error.status);
  return false;
}

void Call::finish_use(CUresult result) {
  const bool ran = result == CUDA_SUCCESS && (timeline_ || !visits_.empty());
  release(result);
  // Only now, since the source may have been found to be a table while the call waited.
  if (ran) operands.copy_tables();
}

void Call::release(CUresult result) {
  Timeline* timeline = std::exchange(timeline_, nullptr);
  if (std::exchange(is_judged_, false)) {
    pager->launch_costs().finish(launch_, lease_, std::get<CUstream>(stream_key_),
                                 result == CUDA_SUCCESS);
  }
  if (timeline) pager->release(lease_, result == CUDA_SUCCESS ? timeline : nullptr);
  for (; !visits_.empty(); visits_.pop_back()) {
    auto& [visited, lease] = visits_.back();
    visited->release(lease, result == CUDA_SUCCESS ? lease.stream : nullptr);
  }
}

}  // namespace oversub
