// Peer access, and the routes of copies between GPUs.
#include "intercept/calls/peers.h"
#include "base/notice.h"
#include "intercept/calls/pools.h"

namespace oversub {
namespace {

struct Owner {
  CUcontext context = nullptr;  // Null for host memory.
  CUdevice device = -1;
};

Owner owner_of(CUdeviceptr address) {
  if (const Pager* pager = pagers().at(address)) {
    return {pager->gpu().context(), pager->gpu().device()};
  }
  const auto ask = [&](void* answer, CUpointer_attribute attribute) {
    return driver().cuPointerGetAttribute(answer, attribute, address) == CUDA_SUCCESS;
  };
  Owner owner;
  unsigned type = 0;
  if (!ask(&type, CU_POINTER_ATTRIBUTE_MEMORY_TYPE) || type != CU_MEMORYTYPE_DEVICE ||
      !ask(&owner.device, CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL)) {
    return {};
  }
  // Memory from a pool, or that is mapped, belongs to no context.
  if (!ask(&owner.context, CU_POINTER_ATTRIBUTE_CONTEXT) || !owner.context) {
    owner.context = primary_context(owner.device);
  }
  return owner;
}

CUdevice device_of_stream(CUstream stream) {
  CUcontext context = nullptr;
  if (driver().cuStreamGetCtx(stream, &context) != CUDA_SUCCESS) return -1;
  const Pager* pager = pagers().of_context(context);
  return pager ? pager->gpu().device() : device_of(context);
}

// The program's call has succeeded by now, for the driver's own memory.
void change_access(CUdevice owner, CUdevice peer, bool enabled, CUresult& result) {
  if (result != CUDA_SUCCESS) return;
  result = GpuRegistry::instance().peers().set_access(owner, peer, enabled);
  if (result == CUDA_SUCCESS) return;
  alert("cannot give GPU " + std::to_string(peer) + " access to the paged memory of GPU " +
        std::to_string(owner) + ": " + DriverError("cuMemSetAccess", result).what());
}

void change_context_access(Call& call, CUcontext owner, bool enabled) {
  call.at_exit = [peer = call.context, owner, enabled](CUresult& result) {
    const OwnCalls own;
    if (result == CUDA_SUCCESS) change_access(device_of(owner), device_of(peer), enabled, result);
  };
}

}  // namespace

std::optional<PeerRoute> peer_route(CUdeviceptr target, CUdeviceptr source) {
  if (!pagers().at(target) && !pagers().at(source)) return std::nullopt;
  const OwnCalls own;
  const Owner to = owner_of(target), from = owner_of(source);
  if (!to.context || !from.context || to.device == from.device) return std::nullopt;
  return PeerRoute{to.context, from.context};
}

bool can_reach(CUstream stream, CUdeviceptr address) {
  const Pager* owner = pagers().at(address);
  if (!owner) return true;
  const OwnCalls own;
  return owner->gpu().is_open_to(device_of_stream(stream));
}

void let_reach_operands(Call& call, CUstream stream) {
  if (call.operands.list().empty()) return;
  const OwnCalls own;
  const CUdevice device = device_of_stream(call.stream(stream));
  for (const Operand& operand : call.operands.list()) {
    const Pager* owner = pagers().at(operand.extent.address);
    if (owner && owner->gpu().can_be_peer(device)) {
      owner->gpu().access().admit(device, PeerAccess::Reason::kCopies);
    }
  }
}

void add_peer_handlers(Handlers& handlers) {
  const auto enable = [](Call& call, auto& p) { change_context_access(call, p.peerContext, true); };
  const auto disable = [](Call& call, auto& p) {
    change_context_access(call, p.peerContext, false);
  };
  OVERSUB_ON(kAlways, cuCtxEnablePeerAccess, enable);
  OVERSUB_ON(kAlways, cuCtxDisablePeerAccess, disable);

  // Paged memory from a pool shares its addresses with other memory, so
  // access that was given to a pool is not taken away again.
  const auto pool_access = [](Call& call, auto& params) {
    call.at_exit = [&params](CUresult& result) {
      const OwnCalls own;
      const auto pool = describe_pool(params.pool);
      if (result != CUDA_SUCCESS || !pool || !pool->can_be_paged) return;
      for (const CUmemAccessDesc& right : std::span(params.map, params.count)) {
        if (right.location.type != CU_MEM_LOCATION_TYPE_DEVICE || !right.flags) continue;
        change_access(pool->device, right.location.id, true, result);
      }
    };
  };
  OVERSUB_ON(kAlways, cuMemPoolSetAccess, pool_access);
}

}  // namespace oversub
