#pragma once

#include <array>
#include <functional>
#include <list>
#include <string_view>

#include "budget/host_claim.h"
#include "driver/newer_calls.h"
#include "gpu/failure.h"
#include "gpu/registry.h"
#include "intercept/operands/operands.h"
#include "intercept/work.h"

namespace oversub {

// The driver call that a thread is in, from its entry callback to its exit callback.
//
// The hook answers a call by making its arguments harmless on entry, and writing the outputs and
// the result on exit.
class Call {
 public:
  // The calling thread's. It outlives thread-local destructors, which may still call the driver.
  static Call& current();

  void enter(CUcontext current_context, bool per_thread_default);
  // Between these two the driver has the call, for any length of time.
  void hand_over();
  void take_back();
  void leave(CUresult& result);

  // Whether memory that the call names may belong to another context than its own.
  bool spans_gpus() const { return pagers().several() || context != pager->gpu().context(); }
  // With the default stream spelled out.
  CUstream stream(CUstream handle) const;
  bool is_capturing(CUstream handle) const;
  // The same, from the driver itself, which needs no pager.
  bool asks_if_capturing(CUstream handle) const {
    CUstreamCaptureStatus status = CU_STREAM_CAPTURE_STATUS_NONE;
    const CUresult result = driver().cuStreamIsCapturing(stream(handle), &status);
    return result == CUDA_ERROR_STREAM_CAPTURE_IMPLICIT || status != CU_STREAM_CAPTURE_STATUS_NONE;
  }

  // Gets `operands` into place and pins them until the call leaves. If that cannot be done, the
  // call gets an error as its answer and the handler must cancel it.
  [[nodiscard]] bool use(CUstream handle);
  // Holds the operands in place for good, for a graph's copy or memset. The driver ties such a node
  // to the mappings that it saw, and crashes on replay if they have gone.
  [[nodiscard]] bool keep_operands();
  // For work that a handler issues itself, in place of the program's call.
  void finish_use(CUresult result);

  void answer(CUresult result) { answer_ = result; }
  bool is_answered() const { return answer_.has_value(); }

  const char* name = "";
  CUcontext context = nullptr;
  // The context's own, or else another. Null until the first allocation. For what is at an
  // address, ask `pagers()`.
  Pager* pager = nullptr;
  Work work;
  Operands operands;
  std::function<void(CUresult&)> at_exit;
  std::optional<HostClaim> host_claim;
  int depth = 0;

  // Set by an adapter that will report it: operands that cannot fit then cancel this thread's work
  // without poisoning the process, and their size is left in `refused_bytes`.
  bool guarded = false;
  Bytes refused_bytes = 0;

  // Edited copies of arguments that the program passed by pointer to const.
  union {
    CUlaunchConfig launch;
    CUDA_MEMCPY2D copy_2d;
    CUDA_MEMCPY3D copy_3d;
    CUDA_MEMCPY3D_PEER copy_3d_peer;
    CUDA_MEMCPY3D_BATCH_OP batch_op;
  } stand_in;

 private:
  // The call's operands on a GPU other than its own.
  struct Visit {
    Pager* pager;
    Lease lease;
  };

  // False if the operands must be worked out again.
  bool pin(CUstream stream);
  bool pin_on_each_gpu(CUstream stream);
  bool acquire(Pager& owner, Lease& lease);
  bool acquire_by_cost(CUstream stream);
  void release(CUresult result);

  bool per_thread_default_ = false;
  std::optional<CUresult> answer_;
  Lease lease_;
  std::tuple<std::uint64_t, CUcontext, CUstream> stream_key_;  // Of `lease_.stream`.
  Timeline* timeline_ = nullptr;
  bool is_judged_ = false;
  LaunchCosts::Launch launch_;
  std::list<Visit> visits_;  // Pagers point at their leases.
  std::optional<KeepAlive> alive_;
};

// The entry handler for each driver call that the hook watches.
class Handlers {
 public:
  struct Entry {
    void (*enter)(Call&, void* params) = nullptr;
    bool per_thread_default = false;
    // It runs or waits for work, so it must fail once a call has been cancelled.
    bool is_work = false;
    // It matters before there is a pager.
    bool always = false;
    const char* name = nullptr;  // Null if its arguments are not decoded.
    // Comes first, and changes nothing of the call. It runs for the recorder too, with no pager.
    void (*decode)(Call&, void* params) = nullptr;
  };
  // kDecodedWork is kWork that fills `Call::work`. kDecode sets only `decode`.
  enum Kind { kWork, kDecodedWork, kPaged, kAlways, kAlwaysWork, kDecode };

  template <class Params, Kind kind, class Handler>
  void add(std::size_t id, const char* symbol, Handler) {
    const std::string_view name = symbol;
    Entry& entry = entries_[id] = {nullptr, name.ends_with("_ptsz") || name.ends_with("_ptds"),
                                   kind == kWork || kind == kDecodedWork || kind == kAlwaysWork,
                                   kind == kAlways || kind == kAlwaysWork, symbol};
    (kind == kDecode ? entry.decode : entry.enter) = [](Call& call, void* params) {
      Handler{}(call, *static_cast<Params*>(params));
    };
    if constexpr (kind == kDecodedWork) {
      entry.decode = [](Call& call, void* params) {
        call.work.decode(*static_cast<Params*>(params));
      };
    }
  }
  // For a call whose arguments do not matter.
  void add_wait(std::size_t id) {
    entries_[id] = {[](Call&, void*) {}, false, true, false};
  }
  void add_undecoded(std::size_t id, void (*enter)(Call&, void* params)) { entries_[id] = {enter}; }

  const auto& entries() const { return entries_; }

 private:
  std::array<Entry, kCallIds> entries_{};
};

// `handler` is a lambda without captures, of a Call and the call's parameter struct.
#define OVERSUB_ON(kind, name, handler) \
  handlers.add<name##_params, Handlers::kind>(CUPTI_DRIVER_TRACE_CBID_##name, #name, handler)
// The same, and for the form whose default stream is per thread.
#define OVERSUB_ON_BOTH(kind, name, suffix, handler)                                           \
  handlers.add<name##_params, Handlers::kind>(CUPTI_DRIVER_TRACE_CBID_##name, #name, handler); \
  handlers.add<name##_params, Handlers::kind>(CUPTI_DRIVER_TRACE_CBID_##name##suffix,          \
                                              #name #suffix, handler)

void add_memory_handlers(Handlers& handlers);  // With the next two.
void add_driver_memory_handlers(Handlers& handlers);
void add_pool_handlers(Handlers& handlers);
void add_pointer_handlers(Handlers& handlers);  // With the next two.
void add_peer_handlers(Handlers& handlers);
void add_ipc_handlers(Handlers& handlers);
void add_launch_handlers(Handlers& handlers);
void add_copy_handlers(Handlers& handlers);
void add_graph_handlers(Handlers& handlers);
void add_stream_handlers(Handlers& handlers);
void add_context_handlers(Handlers& handlers);
void add_code_handlers(Handlers& handlers);
void add_managed_handlers(Handlers& handlers);
void add_unknown_handlers(Handlers& handlers);  // Last.

// Shows the steering what the call's work uses of managed memory.
void steer(Call& call, ManagedMemory& memory);

}  // namespace oversub
