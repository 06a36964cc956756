// Kernel launches, and the modules that kernels come from.
#include "intercept/call.h"
#include "intercept/operands/pointer_tables.h"
#include "intercept/operands/variable_stores.h"
#include "intercept/stack_room.h"

namespace oversub {
namespace {

// False if the launch must be cancelled, which a grid of no blocks does.
bool launch(Call& call) {
  const KernelTraits& traits = call.work.traits();
  call.operands.words().assign(call.work.words().begin(), call.work.words().end());
  if (traits.stack_bytes > kUsualStack && call.context == call.pager->gpu().context()) {
    make_room_for_stack(*call.pager, traits.stack_bytes);
  }
  VariableStores::instance().note_launch(traits, call.operands.words());
  call.operands.add_launch(traits);
  return call.use(call.work.stream);
}

template <class Params>
void note_variable(Call& call, Params& params, const void* module) {
  call.at_exit = [&params, module](CUresult& result) {
    if (result != CUDA_SUCCESS || !params.dptr) return;
    // The size is optional, and a table that starts there is followed to its own end.
    PointerTables::instance().add_variable(module,
                                           {*params.dptr, params.bytes ? *params.bytes : 8});
  };
}

void unload(Call& call, const void* module) {
  PointerTables::instance().forget_variables(module);
  VariableStores::instance().forget(module);
  forget_kernels();  // By the exit, another thread may have one of its handles.
  call.at_exit = [](CUresult&) { forget_kernels(); };
}

void add_modules(Handlers& handlers) {
  const auto of_module = [](Call& call, auto& p) { note_variable(call, p, p.hmod); };
  const auto of_library = [](Call& call, auto& p) { note_variable(call, p, p.library); };
  OVERSUB_ON(kAlways, cuModuleGetGlobal_v2, of_module);
  OVERSUB_ON(kAlways, cuLibraryGetGlobal, of_library);

  const auto unload_module = [](Call& call, auto& p) { unload(call, p.hmod); };
  const auto unload_library = [](Call& call, auto& p) { unload(call, p.library); };
  OVERSUB_ON(kAlways, cuModuleUnload, unload_module);
  OVERSUB_ON(kAlways, cuLibraryUnload, unload_library);
}

}  // namespace

void add_launch_handlers(Handlers& handlers) {
  const auto plain = [](Call& call, auto& params) {
    if (!launch(call)) params.gridDimX = 0;
  };
  const auto configured = [](Call& call, auto& params) {
    if (!params.config || launch(call)) return;
    call.stand_in.launch = *params.config;
    call.stand_in.launch.gridDimX = 0;
    params.config = &call.stand_in.launch;
  };
  OVERSUB_ON_BOTH(kDecodedWork, cuLaunchKernel, _ptsz, plain);
  OVERSUB_ON_BOTH(kDecodedWork, cuLaunchCooperativeKernel, _ptsz, plain);
  OVERSUB_ON_BOTH(kDecodedWork, cuLaunchKernelEx, _ptsz, configured);
  add_modules(handlers);
}

}  // namespace oversub
