// Kernel launches, and the modules that kernels come from.
#include "intercept/call.h"
#include "intercept/operands/pointer_tables.h"
#include "intercept/operands/variable_stores.h"
#include "intercept/stack_room.h"

namespace oversub {
namespace {

// False if the launch must be cancelled, which a grid of no blocks does.
template <class Shape>
bool launch(Call& call, const Shape& shape, CUfunction function, void** arguments, void** extra) {
  const KernelLaunch kernel{function,
                            std::uint64_t{shape.gridDimX} * shape.gridDimY * shape.gridDimZ,
                            std::uint64_t{shape.blockDimX} * shape.blockDimY * shape.blockDimZ,
                            shape.sharedMemBytes,
                            arguments,
                            extra};
  const KernelTraits traits = scan_arguments(kernel, call.operands.words());
  if (traits.stack_bytes > kUsualStack && call.context == call.pager->gpu().context()) {
    make_room_for_stack(*call.pager, traits.stack_bytes);
  }
  VariableStores::instance().note_launch(traits, call.operands.words());
  call.operands.add_launch(traits);
  return call.use(shape.hStream);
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
    if (!launch(call, params, params.f, params.kernelParams, params.extra)) params.gridDimX = 0;
  };
  const auto cooperative = [](Call& call, auto& params) {
    if (!launch(call, params, params.f, params.kernelParams, nullptr)) params.gridDimX = 0;
  };
  const auto configured = [](Call& call, auto& params) {
    if (!params.config ||
        launch(call, *params.config, params.f, params.kernelParams, params.extra)) {
      return;
    }
    call.stand_in.launch = *params.config;
    call.stand_in.launch.gridDimX = 0;
    params.config = &call.stand_in.launch;
  };
  OVERSUB_ON_BOTH(kWork, cuLaunchKernel, _ptsz, plain);
  OVERSUB_ON_BOTH(kWork, cuLaunchCooperativeKernel, _ptsz, cooperative);
  OVERSUB_ON_BOTH(kWork, cuLaunchKernelEx, _ptsz, configured);
  add_modules(handlers);
}

}  // namespace oversub
