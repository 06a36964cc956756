#include "entry/runtime/runtime.h"

#include <dlfcn.h>

#include <cstdlib>

#include "driver/call_params.h"
#include "entry/runtime/launch_group.h"
#include "gpu/registry.h"
#include "intercept/hook.h"
#include "intercept/operands/loaded_code.h"
#include "observe/attribution/attribution.h"

namespace oversub::runtime {
namespace {

constexpr const char* kInjectionVariable = "CUDA_INJECTION64_PATH";

std::atomic<const std::string*> g_cupti_path{nullptr};

bool is_oversub(std::string_view library) { return library.ends_with("/liboversub.so"); }

// Subscribing could initialise CUDA before the program has chosen its devices, or has forked. So
// the driver is asked to call us when it starts.
void attach_when_cuda_starts() {
  CUcontext context;
  Dl_info library;
  const char* injected = std::getenv(kInjectionVariable);
  if (injected && *injected && !is_oversub(injected)) {
    hook::give_up(std::string("a profiler holds CUPTI (") + kInjectionVariable + " is set)");
  } else if (driver().cuCtxGetCurrent(&context) == CUDA_ERROR_NOT_INITIALIZED &&
             dladdr(reinterpret_cast<void*>(&driver_version), &library)) {
    setenv(kInjectionVariable, library.dli_fname, 1);
  } else {
    hook::attach(*g_cupti_path);
  }
}

// A pager's figures go with its context, which many programs destroy before they exit.
void report_before_contexts_go() {
  const auto report = [](const hook::ObservedCall&, const auto&) { launch_group::report(); };
  OVERSUB_OBSERVE(cuCtxDestroy_v2, report, nullptr);
  OVERSUB_OBSERVE(cuDevicePrimaryCtxReset, report, nullptr);
  OVERSUB_OBSERVE(cuDevicePrimaryCtxReset_v2, report, nullptr);
}

}  // namespace

int driver_version() { return driver().version; }

void start(const PagerOptions& options, const std::string& cupti_path, Moment moment) {
  if (has_started()) return GpuRegistry::instance().configure(options, nullptr);
  g_cupti_path = new std::string(cupti_path);
  attribution::start();
  report_before_contexts_go();
  GpuRegistry::instance().configure(options, [] {
    hook::attach(*g_cupti_path);
    std::string problem = hook::problem();
    Ledger::instance().host_pins_reported = problem.empty();
    return problem;
  });
  if (moment == Moment::kAny) attach_when_cuda_starts();
}

void observe(const std::string& cupti_path, Moment moment) {
  if (has_started()) return;
  g_cupti_path = new std::string(cupti_path);
  attribution::start();
  hook::observe_only();
  if (moment == Moment::kAny) attach_when_cuda_starts();
}

bool has_started() { return g_cupti_path != nullptr; }

void attach_as_cuda_starts() {
  hook::attach(*g_cupti_path);
  GpuRegistry::instance().peers().note_hook_saw_cuda_start();
  LoadedCode::instance().note_cuda_start();
}

}  // namespace oversub::runtime
