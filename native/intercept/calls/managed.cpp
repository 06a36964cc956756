// Managed memory: charging the program's own, and showing the steering what each call uses of ours.
// A call that is missing here is only slower, since the driver then migrates on faults.
#include <unordered_map>

#include "base/notice.h"
#include "gpu/managed/charges.h"
#include "intercept/call.h"
#include "intercept/operands/graph_words.h"

namespace oversub {
namespace {

// RMM and pluggable allocators raise errors of their own, which no adapter can add the reason to.
void explain_now_and_then(const std::string& reason) {
  static std::atomic<Instant> next{};
  if (Clock::now() < next.load()) return;
  next = Clock::now() + 10s;
  alert(reason);
}

void charge_for_program(Call& call, cuMemAllocManaged_params& params) {
  if (!params.dptr || params.bytesize == 0 || !call.context) return;
  managed::Charges& charges = managed::Charges::instance();
  const Bytes cost = managed::Charges::cost_of(params.bytesize);
  if (charges.charge_making_room(cost)) {
    call.at_exit = [&charges, &call, &params, cost](CUresult& result) {
      if (result != CUDA_SUCCESS) return charges.refund(cost);
      charges.attach(*params.dptr, {cost, call.context});
    };
    return;
  }
  const std::string reason = charges.explain_refusal(params.bytesize) +
                             ", or have the program allocate ordinary GPU memory.";
  failure::refuse(reason);
  explain_now_and_then(reason);
  params.bytesize = 0;
  call.answer(CUDA_ERROR_OUT_OF_MEMORY);
}

void steer(Call& call, ManagedMemory& memory, std::span<const Operand> operands, CUstream handle) {
  // Captured work does not run now.
  if (operands.empty() || call.context != memory.context() || call.asks_if_capturing(handle))
    return;
  auto sequel = memory.prepare(operands, call.stream(handle));
  if (!sequel) return;
  call.at_exit =
      [&memory, earlier = std::move(call.at_exit),
       next = std::make_shared<ManagedMemory::Sequel>(std::move(*sequel))](CUresult& result) {
        if (earlier) earlier(result);
        const OwnCalls own;
        memory.look_ahead(*next);
      };
}

template <class Shape, class Params>
void steer_launch(Call& call, const Shape& shape, const Params& params) {
  ManagedMemory& memory = *call.managed;
  if (!memory.sees_arguments()) return;
  KernelLaunch launch{params.f, std::uint64_t{shape.gridDimX} * shape.gridDimY * shape.gridDimZ,
                      std::uint64_t{shape.blockDimX} * shape.blockDimY * shape.blockDimZ,
                      shape.sharedMemBytes, params.kernelParams};
  if constexpr (requires { params.extra; }) launch.extra = params.extra;
  std::vector<std::uint64_t> words;
  const KernelTraits kernel = scan_arguments(launch, words);
  std::vector<Operand> operands = memory.find_operands(words);
  choose_uses(operands, kernel);
  steer(call, memory, operands, shape.hStream);
}

// A download reads its source once, which the bus does as well from the host as from the GPU.
template <class Params>
void steer_write(Call& call, const Params& params, Extent target, CUdeviceptr source = 0) {
  ManagedMemory& memory = *call.managed;
  if (target.size == 0 || !memory.allocation_at(target.address)) return;
  std::vector<Operand> operands{{target}};
  if (memory.allocation_at(source)) operands.push_back({{source, target.size}});
  CUstream stream = nullptr;
  if constexpr (requires { params.hStream; }) stream = params.hStream;
  steer(call, memory, operands, stream);
}

void add_steered_work(Handlers& handlers) {
  const auto plain = [](Call& call, auto& p) { steer_launch(call, p, p); };
  const auto configured = [](Call& call, auto& p) {
    if (p.config) steer_launch(call, *p.config, p);
  };
  OVERSUB_ON_BOTH(kManaged, cuLaunchKernel, _ptsz, plain);
  OVERSUB_ON_BOTH(kManaged, cuLaunchCooperativeKernel, _ptsz, plain);
  OVERSUB_ON_BOTH(kManaged, cuLaunchKernelEx, _ptsz, configured);

  const auto any = [](Call& call, auto& p) { steer_write(call, p, {p.dst, p.ByteCount}, p.src); };
  const auto up = [](Call& call, auto& p) { steer_write(call, p, {p.dstDevice, p.ByteCount}); };
  const auto across = [](Call& call, auto& p) {
    steer_write(call, p, {p.dstDevice, p.ByteCount}, p.srcDevice);
  };
  OVERSUB_ON_BOTH(kManaged, cuMemcpy, _ptds, any);
  OVERSUB_ON_BOTH(kManaged, cuMemcpyAsync, _ptsz, any);
  OVERSUB_ON_BOTH(kManaged, cuMemcpyHtoD_v2, _ptds, up);
  OVERSUB_ON_BOTH(kManaged, cuMemcpyHtoDAsync_v2, _ptsz, up);
  OVERSUB_ON_BOTH(kManaged, cuMemcpyDtoD_v2, _ptds, across);
  OVERSUB_ON_BOTH(kManaged, cuMemcpyDtoDAsync_v2, _ptsz, across);

  const auto bytes = [](Call& call, auto& p) { steer_write(call, p, {p.dstDevice, p.N}); };
  const auto words = [](Call& call, auto& p) { steer_write(call, p, {p.dstDevice, 4 * p.N}); };
  OVERSUB_ON_BOTH(kManaged, cuMemsetD8_v2, _ptds, bytes);
  OVERSUB_ON_BOTH(kManaged, cuMemsetD8Async, _ptsz, bytes);
  OVERSUB_ON_BOTH(kManaged, cuMemsetD32_v2, _ptds, words);
  OVERSUB_ON_BOTH(kManaged, cuMemsetD32Async, _ptsz, words);
}

// What each executable graph named when it was made. Never destroyed.
struct SteeredGraphs {
  std::mutex mutex;
  std::unordered_map<CUgraphExec, std::vector<std::uint64_t>> words;
};

SteeredGraphs& steered_graphs() {
  static SteeredGraphs& graphs = *new SteeredGraphs;
  return graphs;
}

void add_steered_graphs(Handlers& handlers) {
  const auto instantiate = [](Call& call, auto& params) {
    call.at_exit = [&params, earlier = std::move(call.at_exit)](CUresult& result) {
      if (earlier) earlier(result);
      if (result != CUDA_SUCCESS) return;
      std::vector<std::uint64_t> words = addresses_in(params.hGraph);
      std::lock_guard lock(steered_graphs().mutex);
      steered_graphs().words[*params.phGraphExec] = std::move(words);
    };
  };
  OVERSUB_ON(kManaged, cuGraphInstantiate, instantiate);
  OVERSUB_ON(kManaged, cuGraphInstantiate_v2, instantiate);
  OVERSUB_ON(kManaged, cuGraphInstantiateWithFlags, instantiate);
  OVERSUB_ON_BOTH(kManaged, cuGraphInstantiateWithParams, _ptsz, instantiate);

  const auto launch = [](Call& call, auto& params) {
    ManagedMemory& memory = *call.managed;
    std::unique_lock lock(steered_graphs().mutex);
    const auto found = steered_graphs().words.find(params.hGraph);
    if (found == steered_graphs().words.end()) return;
    const std::vector<Operand> operands = memory.find_operands(found->second);
    lock.unlock();
    steer(call, memory, operands, params.hStream);
  };
  OVERSUB_ON_BOTH(kManaged, cuGraphLaunch, _ptsz, launch);

  const auto destroy = [](Call&, auto& params) {
    std::lock_guard lock(steered_graphs().mutex);
    steered_graphs().words.erase(params.hGraphExec);
  };
  OVERSUB_ON(kManaged, cuGraphExecDestroy, destroy);
}

}  // namespace

void add_managed_handlers(Handlers& handlers) {
  const auto own = [](Call& call, auto& params) { charge_for_program(call, params); };
  OVERSUB_ON(kAlways, cuMemAllocManaged, own);
  add_steered_work(handlers);
  add_steered_graphs(handlers);
}

}  // namespace oversub
