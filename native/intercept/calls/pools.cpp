#include "intercept/calls/pools.h"

#include <unordered_map>

#include "intercept/call.h"

namespace oversub {
namespace {

// Those that the program has made. Never destroyed.
struct CreatedPools {
  static CreatedPools& instance() {
    static CreatedPools& pools = *new CreatedPools;
    return pools;
  }

  std::mutex mutex;
  std::unordered_map<CUmemoryPool, DriverPool> by_handle;
};

void trim_caches() { pagers().for_each(std::mem_fn(&Pager::trim_cache)); }

}  // namespace

std::optional<DriverPool> describe_pool(CUmemoryPool pool) {
  CreatedPools& created = CreatedPools::instance();
  if (const std::lock_guard lock(created.mutex); created.by_handle.contains(pool))
    return created.by_handle.at(pool);
  int count = 0;
  driver().cuDeviceGetCount(&count);
  // The current device first, since asking makes a device's pool.
  CUdevice current = 0;
  driver().cuCtxGetDevice(&current);
  for (int step = 0; step < count; ++step) {
    const CUdevice device = (current + step) % count;
    CUmemoryPool its_own;
    const bool found = driver().cuDeviceGetDefaultMemPool(&its_own, device) == CUDA_SUCCESS;
    if (found && its_own == pool) return DriverPool{device};
  }
  return std::nullopt;
}

void add_pool_handlers(Handlers& handlers) {
  const auto create = [](Call& call, auto& params) {
    call.at_exit = [&params](CUresult& result) {
      if (result != CUDA_SUCCESS) return;
      const CUmemPoolProps& wanted = *params.poolProps;
      if (wanted.allocType != CU_MEM_ALLOCATION_TYPE_PINNED ||
          wanted.location.type != CU_MEM_LOCATION_TYPE_DEVICE) {
        return;
      }
      const std::lock_guard lock(CreatedPools::instance().mutex);
      CreatedPools::instance().by_handle[*params.pool] = {
          wanted.location.id, wanted.handleTypes == CU_MEM_HANDLE_TYPE_NONE && wanted.maxSize == 0};
    };
  };
  const auto destroy = [](Call&, auto& params) {
    trim_caches();
    const std::lock_guard lock(CreatedPools::instance().mutex);
    CreatedPools::instance().by_handle.erase(params.pool);
  };
  const auto trim = [](Call&, auto&) { trim_caches(); };
  OVERSUB_ON(kAlways, cuMemPoolCreate, create);
  OVERSUB_ON(kAlways, cuMemPoolDestroy, destroy);
  OVERSUB_ON(kPaged, cuMemPoolTrimTo, trim);
}

}  // namespace oversub
