// Managed memory: charging the program's own, and showing the steering what each call uses of ours.
// A call that is missing here is only slower, since the driver then migrates on faults.
#include "base/notice.h"
#include "gpu/managed/charges.h"
#include "intercept/call.h"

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

std::vector<Operand> managed_operands(Work& work, ManagedMemory& memory) {
  if (work.kind == Work::Kind::kGraph) return memory.find_operands(work.words());
  if (work.kind == Work::Kind::kKernel) {
    std::vector<Operand> operands = memory.find_operands(work.words());
    choose_uses(operands, work.traits());
    return operands;
  }
  const auto is_ours = [&](Extent range, Work::Side side) {
    return side != Work::Side::kHost && range.size > 0 && memory.allocation_at(range.address);
  };
  // A download reads its source once, which the bus does as well from the host as from the GPU.
  const auto [target, source] = work.extents;
  if (work.is_strided || !is_ours(target, work.target_side)) return {};
  if (!is_ours(source, work.source_side)) return {{target}};
  return {{target}, {source}};
}

}  // namespace

void steer(Call& call, ManagedMemory& memory) {
  Work& work = call.work;
  if (work.kind == Work::Kind::kNone || call.is_answered() || call.context != memory.context())
    return;
  const std::vector<Operand> operands = managed_operands(work, memory);
  // Captured work does not run now.
  if (operands.empty() || call.asks_if_capturing(work.stream)) return;
  auto sequel = memory.prepare(operands, work.stream);
  if (!sequel) return;
  call.at_exit =
      [&memory, earlier = std::move(call.at_exit),
       next = std::make_shared<ManagedMemory::Sequel>(std::move(*sequel))](CUresult& result) {
        if (earlier) earlier(result);
        const OwnCalls own;
        memory.look_ahead(*next);
      };
}

void add_managed_handlers(Handlers& handlers) {
  const auto own = [](Call& call, auto& params) { charge_for_program(call, params); };
  OVERSUB_ON(kAlways, cuMemAllocManaged, own);
}

}  // namespace oversub
