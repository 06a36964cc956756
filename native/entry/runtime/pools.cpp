#include "entry/runtime/pools.h"

#include "base/exemption.h"
#include "gpu/registry.h"
#include "intercept/operands/pointer_tables.h"

namespace oversub::runtime {
namespace {

CUcontext current_context() {
  CUcontext context = nullptr;
  driver().cuCtxGetCurrent(&context);
  return context;
}

// The smallest segments are cut into very many blocks, and are not worth following.
Pager* pager_that_follows(Extent block) {
  Pager* pager = pagers().at(block.address);
  if (!pager || block.size >= kSmallestPaged) return pager;
  const auto whole = pager->table().extent_of(block.address);
  return whole && whole->size > kSmallestPaged ? pager : nullptr;
}

}  // namespace

bool needs_adapters() {
  const KeepAlive alive;
  GpuRegistry& gpus = GpuRegistry::instance();
  if ((pagers().first() || gpus.managed()) && gpus.hooked()) return false;
  if (gpus.ipc() == Ipc::kDriver) return false;
  const Exemption exemption;
  const OwnCalls own;
  const CUcontext context = current_context();
  return (gpus.open_managed(context) || gpus.open(context)) && !gpus.hooked();
}

CUdeviceptr allocate_unhooked(Bytes size) {
  const KeepAlive alive;
  const Exemption exemption;
  const OwnCalls own;
  GpuRegistry& gpus = GpuRegistry::instance();
  if (ManagedMemory* memory = gpus.managed()) {
    if (const auto address = gpus.allocate(*memory, size)) return *address;
  }
  Pager* pager = gpus.open(current_context());
  return pager ? gpus.allocate(*pager, size) : 0;
}

bool free_unhooked(CUdeviceptr address) {
  const KeepAlive alive;
  if (ManagedMemory* memory = GpuRegistry::instance().managed();
      memory && !GpuRegistry::instance().hooked()) {
    const Exemption exemption;
    const OwnCalls own;
    if (memory->free(address)) return true;
  }
  Pager* pager = pagers().at(address);
  if (!pager || GpuRegistry::instance().hooked() || !pager->table().extent_of(address))
    return false;
  const Exemption exemption;
  const OwnCalls own;
  // With no hook there are no fences, so wait as the driver's own free would.
  pagers().for_each([&](Pager& user) {
    const InContext current(user.gpu().context());
    driver().cuCtxSynchronize();
  });
  return pager->free(address);
}

void count_blocks(Extent segment) {
  const KeepAlive alive;
  Pager* pager = pagers().at(segment.address);
  if (!pager || segment.size <= kSmallestPaged) return;
  const Exemption exemption;
  pager->count_blocks(segment.address);
}

void block_freed(Extent block, std::optional<std::uint64_t> ticket) {
  const KeepAlive alive;
  Pager* pager = pager_that_follows(block);
  if (!pager) return;
  const Exemption exemption;
  pager->block_freed(block, ticket);
}

std::uint64_t block_reused(Extent block) {
  if (!pagers().first()) return 0;
  const KeepAlive alive;
  const Exemption exemption;
  PointerTables::instance().hand_out(block);
  Pager* pager = pager_that_follows(block);
  return pager ? pager->block_reused(block) : 0;
}

}  // namespace oversub::runtime
