#include "intercept/calls/driver_memory.h"

#include <unordered_map>

#include "base/notice.h"
#include "base/observers.h"
#include "gpu/pager/unpaged_memory.h"
#include "intercept/array_size.h"
#include "intercept/callers.h"
#include "intercept/mapped_handles.h"
#include "intercept/operands/pointer_tables.h"

namespace oversub {
namespace {

// Never destroyed.
struct DriverMemory {
  static DriverMemory& instance() {
    static DriverMemory& memory = *new DriverMemory;
    return memory;
  }

  std::mutex mutex;
  std::unordered_map<CUdeviceptr, DriverCharge> charges;
  MappedHandles handles;
};

// `use` gets the handles under the lock, and its result is given after that.
auto with_handles(auto use) {
  const std::lock_guard lock(DriverMemory::instance().mutex);
  return use(DriverMemory::instance().handles);
}

// `failure::refuse` adds the holders.
std::string explain_refusal_unpaged(Pager& pager, Bytes size, const Obstacle& obstacle) {
  return "cannot allocate " + format_bytes(size) + ": the device budget is " +
         format_bytes(pager.device_limit()) + ", and " + obstacle.cause + ". Up to " +
         format_at_most(pager.room_for_driver()) + " would fit. Raise --device-budget" +
         (obstacle.cure.empty() ? "" : ", or " + obstacle.cure) + ".";
}

void tell_if_much(Pager& pager, Bytes size, const Obstacle& obstacle) {
  static constinit std::atomic<bool> told{false};
  const Bytes limit = pager.device_limit();
  if (excess(pager.room_for_driver(), size) > limit / 2 || told.exchange(true)) return;
  notice(obstacle.cause + ". Such memory counts against the device budget, and can run out");
}

void create_handle(Call& call, cuMemCreate_params& params) {
  if (!params.prop || params.prop->location.type != CU_MEM_LOCATION_TYPE_DEVICE) return;
  const OwnCalls own;
  open_pager_unless_managed(call.context);
  Pager* pager = pagers().of_device(params.prop->location.id);
  if (!pager || !GpuRegistry::instance().hooked()) return;
  std::optional<Obstacle> obstacle;
  if (!called_from_communication_library()) {
    obstacle = {observers().name_caller() +
                " maps GPU memory itself (cuMemCreate), which cannot be paged"};
  }
  auto charge = DriverCharge::make(*pager, params.size, obstacle);
  if (!charge) {
    params.size = 0;
    return call.answer(CUDA_ERROR_OUT_OF_MEMORY);
  }
  call.at_exit = [&params, charge = *charge](CUresult& result) mutable {
    const auto retry = [&] {
      return driver().cuMemCreate(params.handle, params.size, params.prop, params.flags);
    };
    if (!charge.settle(result, retry)) return;
    charge.attach(with_handles([&](auto& all) { return all.create(*params.handle, params.size); }));
  };
}

template <class Params>
void create_array(Call& call, Params& params) {
  const OwnCalls own;
  Pager* pager = open_pager_unless_managed(call.context);
  if (!pager || !GpuRegistry::instance().hooked() || !params.pHandle) return;
  const Obstacle obstacle{observers().name_caller() +
                          " makes CUDA arrays for textures, which cannot be paged"};
  auto charge = DriverCharge::make(*pager, size_of_array(params), obstacle);
  if (!charge) {
    params.pHandle = nullptr;
    return call.answer(CUDA_ERROR_OUT_OF_MEMORY);
  }
  call.at_exit = [&params, charge = *charge](CUresult& result) mutable {
    if (charge.settle(result, nullptr))
      charge.attach(reinterpret_cast<CUdeviceptr>(*params.pHandle));
  };
}

void add_arrays(Handlers& handlers) {
  const auto create = [](Call& call, auto& params) { create_array(call, params); };
  OVERSUB_ON(kAlways, cuArrayCreate_v2, create);
  OVERSUB_ON(kAlways, cuArray3DCreate_v2, create);
  OVERSUB_ON(kAlways, cuMipmappedArrayCreate, create);

  const auto plain = [](Call&, auto& p) {
    refund_driver_memory(reinterpret_cast<CUdeviceptr>(p.hArray));
  };
  const auto mipmapped = [](Call&, auto& p) {
    refund_driver_memory(reinterpret_cast<CUdeviceptr>(p.hMipmappedArray));
  };
  OVERSUB_ON(kWork, cuArrayDestroy, plain);
  OVERSUB_ON(kWork, cuMipmappedArrayDestroy, mipmapped);
}

}  // namespace

std::optional<DriverCharge> DriverCharge::make(Pager& pager, Bytes size,
                                               std::optional<Obstacle> obstacle) {
  const bool pages = GpuRegistry::instance().ipc() == Ipc::kPaged;
  DriverCharge charge(pager, size, obstacle || !pages ? Charge::kInFull : Charge::kUpToHalf);
  if (!obstacle) return charge;
  if (pages) tell_if_much(pager, size, *obstacle);
  charge.is_counted_ = pager.reserve_for_driver(size);
  // An automatic budget is what the card has, which the driver knows best.
  if (charge.is_counted_ || (pages && !pager.is_at_device_budget())) return charge;
  failure::refuse(explain_refusal_unpaged(pager, size, *obstacle));
  return std::nullopt;
}

bool DriverCharge::settle(CUresult& result, const std::function<CUresult()>& retry) {
  const OwnCalls own;
  if (result == CUDA_ERROR_OUT_OF_MEMORY && retry && pager_->give_way(size_)) result = retry();
  const bool has_succeeded = result == CUDA_SUCCESS;
  if (has_succeeded && !is_counted_) pager_->count_driver_memory(size_, charge_);
  if (!has_succeeded && is_counted_) refund();
  return has_succeeded;
}

void DriverCharge::attach(CUdeviceptr address) const {
  refund_driver_memory(address);  // It may have gone unseen, with a pool or a graph.
  const std::lock_guard lock(DriverMemory::instance().mutex);
  DriverMemory::instance().charges.emplace(address, *this);
}

void DriverCharge::refund() const {
  // Its context may have been destroyed since, and the memory with it.
  Pager* pager = pagers().find([&](const Pager& each) { return &each == pager_; });
  if (pager) pager->count_driver_memory(-size_, charge_);
}

void refund_driver_memory(CUdeviceptr address) {
  std::unique_lock lock(DriverMemory::instance().mutex);
  const auto entry = DriverMemory::instance().charges.extract(address);
  lock.unlock();
  if (entry) entry.mapped().refund();
}

Pager* open_pager_unless_managed(CUcontext context) {
  GpuRegistry& gpus = GpuRegistry::instance();
  return gpus.open_managed(context) ? nullptr : gpus.open(context);
}

void add_driver_memory_handlers(Handlers& handlers) {
  const auto create = [](Call& call, auto& params) { create_handle(call, params); };
  const auto map = [](Call& call, auto& params) {
    call.at_exit = [&params](CUresult& result) {
      if (result == CUDA_SUCCESS)
        with_handles([&](auto& all) { all.map(params.ptr, params.handle); });
    };
  };
  const auto release = [](Call&, auto& params) {
    const auto gone = with_handles([&](auto& all) { return all.release(params.handle); });
    std::ranges::for_each(gone, refund_driver_memory);
  };
  const auto unmap = [](Call&, auto& params) {
    if (pagers().at(params.ptr)) return;
    UnpagedMemory::instance().remove({params.ptr, params.size});
    PointerTables::instance().release({params.ptr, params.size});
    const auto gone = with_handles([&](auto& all) { return all.unmap(params.ptr, params.size); });
    std::ranges::for_each(gone, refund_driver_memory);
  };
  OVERSUB_ON(kAlways, cuMemCreate, create);
  OVERSUB_ON(kPaged, cuMemMap, map);
  OVERSUB_ON(kPaged, cuMemRelease, release);
  OVERSUB_ON(kPaged, cuMemUnmap, unmap);
  add_arrays(handlers);
}

}  // namespace oversub
