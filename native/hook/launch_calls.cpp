// Kernel launches.
#include "hook/call.h"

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
  call.operands.add_launch(scan_arguments(kernel, call.operands.words()));
  return call.use(shape.hStream);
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

  const auto unload = [](Call& call, auto&) { call.at_exit = [](CUresult&) { forget_kernels(); }; };
  OVERSUB_ON(kPaged, cuModuleUnload, unload);
  OVERSUB_ON(kPaged, cuLibraryUnload, unload);
}

}  // namespace oversub
