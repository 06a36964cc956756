// Allocating and freeing. The hook answers these below the frameworks' pools, so that each keeps
// its own cache, statistics and out-of-memory error.
#include "base/observers.h"
#include "budget/host_claim.h"
#include "budget/limit_cause.h"
#include "gpu/managed/charges.h"
#include "gpu/pager/unpaged_memory.h"
#include "intercept/call.h"
#include "intercept/callers.h"
#include "intercept/calls/driver_memory.h"
#include "intercept/calls/pools.h"
#include "intercept/ipc/sender.h"
#include "intercept/operands/pinned_tables.h"
#include "intercept/operands/pointer_tables.h"

namespace oversub {
namespace {

std::string explain_refusal_to_pin(Bytes size) {
  const Account& host = Ledger::instance().host;
  return "cannot pin " + format_bytes(size) + " of host memory: " + format_bytes(host.used()) +
         " is in use of the " + format_bytes(host.limit()) + " that " + host_limit_name() +
         " allows. Up to " + format_at_most(excess(host.room(), kFreeMemoryJitter)) +
         " would fit. " + host_cure() + ", or pin less at a time." +
         observers().describe_host_holders().c_str();
}

// The pitch that the driver gives on every GPU so far.
constexpr Bytes kPitchUnit = 512;

// The driver is about to free it.
void release_unpaged(CUdeviceptr address) {
  auto block = UnpagedMemory::instance().look_up(address);
  if (!block) block = UnpagedMemory::ask_driver(address);
  if (!block || block->extent.address != address) return;
  UnpagedMemory::instance().remove(block->extent);
  PointerTables::instance().release(block->extent);
}

bool is_for_driver(Bytes size) {
  return size < kSmallestPaged || GpuRegistry::instance().ipc() == Ipc::kDriver ||
         called_from_communication_library();
}

bool answer_allocation(Call& call, CUdeviceptr* output, CUdeviceptr address) {
  call.answer(address ? CUDA_SUCCESS : CUDA_ERROR_OUT_OF_MEMORY);
  call.at_exit = [output, address](CUresult&) { *output = address; };
  return true;
}

struct Request {
  CUdeviceptr* output;
  Bytes size;
  std::function<CUresult()> retry;  // Repeats the driver's own call, if our chunks were in its way.
  std::optional<CUstream> stream = std::nullopt;
};

// Both are true if the call is answered here, and must be made harmless.
bool leave_to_driver(Call& call, Pager& pager, const Request& request,
                     std::optional<Obstacle> obstacle) {
  auto charge = DriverCharge::make(pager, request.size, std::move(obstacle));
  if (!charge) return answer_allocation(call, request.output, 0);
  call.at_exit = [context = pager.gpu().context(), request,
                  charge = *charge](CUresult& result) mutable {
    if (!charge.settle(result, request.retry)) return;
    charge.attach(*request.output);
    UnpagedMemory::instance().add(
        {{*request.output, request.size}, false, context, !request.stream});
  };
  return false;
}

bool allocate(Call& call, const Request& request) {
  const auto& [output, size, retry, stream] = request;
  const OwnCalls own;
  GpuRegistry& gpus = GpuRegistry::instance();
  if (ManagedMemory* memory = gpus.open_managed(call.context)) {
    if (!gpus.hooked() || !output || (stream && call.asks_if_capturing(*stream))) return false;
    if (!is_for_driver(size)) {
      const auto order = stream ? std::optional(call.stream(*stream)) : std::nullopt;
      const auto address = gpus.allocate(*memory, size, order);
      if (address) return answer_allocation(call, output, *address);
    } else if (!call.pager) {
      return false;
    }
  }
  Pager* pager = gpus.open(call.context);
  if (!pager || !gpus.hooked() || !output) return false;
  call.pager = pager;
  if (gpus.ipc() == Ipc::kDriver && size >= kSmallestPaged) {
    return leave_to_driver(
        call, *pager, request,
        Obstacle{"with OVERSUB_IPC=driver nothing is paged", "set OVERSUB_IPC=paged"});
  }
  if (is_for_driver(size)) return leave_to_driver(call, *pager, request, std::nullopt);
  const Timeline* order =
      stream ? &pager->fences().timeline(call.context, call.stream(*stream)) : nullptr;
  const CUdeviceptr address = gpus.allocate(*pager, size, order);
  if (address && order) PointerTables::instance().hand_out({address, size});
  return answer_allocation(call, output, address);
}

// The driver does the freeing, and the budget is refunded once it has.
void refund_managed(Call& call, CUdeviceptr address) {
  managed::Charges& charges = managed::Charges::instance();
  const auto charge = charges.detach(address);
  if (!charge) return;
  if (ManagedMemory* memory = GpuRegistry::instance().managed()) memory->forget(address);
  call.at_exit = [&charges, address, entry = *charge](CUresult& result) {
    result == CUDA_SUCCESS ? charges.refund(entry.cost) : charges.attach(address, entry);
  };
}

bool free_managed_in_order(Call& call, CUdeviceptr address, CUstream stream) {
  ManagedMemory* memory = GpuRegistry::instance().managed();
  if (!memory || call.asks_if_capturing(stream)) return false;
  const OwnCalls own;
  if (!memory->free_in_order(address, call.stream(stream))) return false;
  call.answer(CUDA_SUCCESS);
  return true;
}

// Likewise. With a stream, the memory is freed in its order.
bool free(Call& call, CUdeviceptr address, std::optional<CUstream> stream) {
  Pager* owner = pagers().at(address);
  const auto extent = owner ? owner->table().extent_of(address) : std::nullopt;
  if (!extent) {
    refund_driver_memory(address);
    release_unpaged(address);
    return false;
  }
  Pager& pager = *owner;
  const OwnCalls own;
  std::optional<Fence> after;
  if (stream) {
    // Now, since another thread may be given it at once.
    if (extent->address == address) PointerTables::instance().release(*extent);
    after = pager.fences().issue(pager.fences().timeline(call.context, call.stream(*stream)), 0, 0);
  }
  ipc::Sender::instance().withdraw({address, 1});
  const bool freed = pager.free(address, after);
  if (freed && !stream) PointerTables::instance().release(*extent);
  call.answer(freed ? pager.fences().failure() : CUDA_ERROR_INVALID_VALUE);
  return true;
}

template <class Params>
void allocate_in_order(Call& call, Params& params) {
  // In a capture this becomes a graph node, whose memory is the driver's.
  if (call.pager && call.is_capturing(params.hStream)) return;
  const auto retry = [&params, stream = call.stream(params.hStream)] {
    return driver().cuMemAllocAsync(params.dptr, params.bytesize, stream);
  };
  if (allocate(call, {params.dptr, params.bytesize, retry, params.hStream})) params.bytesize = 0;
}

template <class Params>
void allocate_from_pool(Call& call, Params& params) {
  const OwnCalls own;
  const auto pool = describe_pool(params.pool);
  if (!pool) return;
  if (pool->can_be_paged && pool->device == device_of(call.context)) {
    return allocate_in_order(call, params);
  }
  open_pager_unless_managed(call.context);
  Pager* pager = pagers().of_device(pool->device);
  if (!pager || !params.dptr || call.is_capturing(params.hStream)) return;
  const auto retry = [&params, stream = call.stream(params.hStream)] {
    return driver().cuMemAllocFromPoolAsync(params.dptr, params.bytesize, params.pool, stream);
  };
  const Obstacle obstacle{
      observers().name_caller() + " allocates from a pool that cannot be paged, " +
      (pool->can_be_paged ? "since it is another GPU's"
                          : "since it is exportable or has a limit of its own")};
  if (leave_to_driver(call, *pager, {params.dptr, params.bytesize, retry, params.hStream},
                      obstacle))
    params.bytesize = 0;
}

void add_device_memory(Handlers& handlers) {
  const auto plain = [](Call& call, auto& params) {
    const auto retry = [&params] { return driver().cuMemAlloc(params.dptr, params.bytesize); };
    if (allocate(call, {params.dptr, params.bytesize, retry})) params.bytesize = 0;
  };
  OVERSUB_ON(kAlways, cuMemAlloc_v2, plain);

  const auto pitched = [](Call& call, auto& params) {
    const Bytes pitch = round_up(params.WidthInBytes, kPitchUnit);
    Bytes size;
    if (!params.pPitch || __builtin_mul_overflow(pitch, params.Height, &size)) return;
    const auto retry = [&params] {
      return driver().cuMemAllocPitch(params.dptr, params.pPitch, params.WidthInBytes,
                                      params.Height, params.ElementSizeBytes);
    };
    if (!allocate(call, {params.dptr, size, retry})) return;
    params.WidthInBytes = params.Height = 0;
    call.at_exit = [write_address = std::move(call.at_exit), &params, pitch](CUresult& result) {
      write_address(result);
      *params.pPitch = pitch;
    };
  };
  OVERSUB_ON(kAlways, cuMemAllocPitch_v2, pitched);

  // This one allocates on the stream's GPU, which need not be the current one.
  const auto ordered = [](Call& call, auto& params) {
    CUcontext owner = nullptr;
    if (driver().cuStreamGetCtx(call.stream(params.hStream), &owner) != CUDA_SUCCESS)
      owner = call.context;
    const InContext current(call.context = owner);
    allocate_in_order(call, params);
  };
  OVERSUB_ON_BOTH(kAlways, cuMemAllocAsync, _ptsz, ordered);

  const auto pooled = [](Call& call, auto& params) { allocate_from_pool(call, params); };
  OVERSUB_ON_BOTH(kAlways, cuMemAllocFromPoolAsync, _ptsz, pooled);

  const auto free_now = [](Call& call, auto& params) {
    refund_managed(call, params.dptr);
    if (free(call, params.dptr, std::nullopt)) params.dptr = 0;
  };
  const auto free_in_order = [](Call& call, auto& params) {
    if (free_managed_in_order(call, params.dptr, params.hStream) ||
        (call.pager && !call.is_capturing(params.hStream) &&
         free(call, params.dptr, params.hStream))) {
      params.dptr = 0;
    }
  };
  OVERSUB_ON(kAlwaysWork, cuMemFree_v2, free_now);
  OVERSUB_ON_BOTH(kAlways, cuMemFreeAsync, _ptsz, free_in_order);
}

template <class Params>
void refuse_to_pin(Call& call, Params& params) {
  failure::refuse(explain_refusal_to_pin(params.bytesize));
  params.bytesize = 0;
  call.answer(CUDA_ERROR_OUT_OF_MEMORY);
}

// Pinned buffers show in RSS at once, and nothing can move them, so there must be room beforehand.
void add_pinned_memory(Handlers& handlers) {
  const auto pin = [](Call& call, auto& params) {
    if (params.bytesize >= kMiB && !call.host_claim.emplace(params.bytesize).is_granted()) {
      return refuse_to_pin(call, params);
    }
    call.at_exit = [&params](CUresult& result) {
      if (result != CUDA_SUCCESS) return;
      CUdevice device = 0;
      driver().cuCtxGetDevice(&device);
      const Extent pinned{reinterpret_cast<CUdeviceptr>(*params.pp), params.bytesize};
      PinnedTables::instance().add(pinned, device);
      UnpagedMemory::instance().note_allocation(pinned, true);
    };
  };
  OVERSUB_ON(kAlways, cuMemHostAlloc, pin);
  OVERSUB_ON(kAlways, cuMemAllocHost_v2, pin);

  const auto pin_in_place = [](Call& call, auto& params) {
    if (!prepare_to_pin(params.p, params.bytesize, call.host_claim)) {
      return refuse_to_pin(call, params);
    }
    const Extent range{reinterpret_cast<CUdeviceptr>(params.p), params.bytesize};
    call.at_exit = [range](CUresult& result) {
      if (result == CUDA_SUCCESS) UnpagedMemory::instance().note_allocation(range, false);
    };
  };
  OVERSUB_ON(kAlways, cuMemHostRegister, pin_in_place);
  OVERSUB_ON(kAlways, cuMemHostRegister_v2, pin_in_place);

  const auto unpin = [](Call&, auto& params) {
    const auto address = reinterpret_cast<CUdeviceptr>(params.p);
    PinnedTables::instance().remove(address);
    release_unpaged(address);
  };
  OVERSUB_ON(kAlwaysWork, cuMemFreeHost, unpin);
  OVERSUB_ON(kAlwaysWork, cuMemHostUnregister, unpin);
}

void add_memory_info(Handlers& handlers) {
  const auto answer = [](Call& call, auto& params) {
    GpuRegistry& gpus = GpuRegistry::instance();
    const MemGetInfo scope = gpus.mem_get_info();
    if (scope == MemGetInfo::kReal) return;
    const OwnCalls own;
    Pager* pager = open_pager_unless_managed(call.context);
    if (!pager) return;
    const MemoryInfo info =
        pager->memory_info(gpus.ipc() == Ipc::kDriver ? MemGetInfo::kBudget : scope);
    call.at_exit = [&params, info](CUresult& result) {
      if (result != CUDA_SUCCESS) return;
      if (params.free) *params.free = info.free;
      if (params.total) *params.total = info.total;
    };
  };
  OVERSUB_ON(kAlways, cuMemGetInfo_v2, answer);
}

}  // namespace

void add_memory_handlers(Handlers& handlers) {
  add_memory_info(handlers);
  add_device_memory(handlers);
  add_pinned_memory(handlers);
  add_driver_memory_handlers(handlers);
  add_pool_handlers(handlers);
}

}  // namespace oversub
