#include "runtime/runtime.h"

#include <dlfcn.h>

#include <cstdlib>

#include "hook/hook.h"
#include "hook/session.h"

extern "C" int InitializeInjection();

namespace oversub::runtime {
namespace {

constexpr const char* kInjectionVariable = "CUDA_INJECTION64_PATH";

std::atomic<const std::string*> g_cupti_path{nullptr};
std::atomic<bool> g_attached_from_the_start{false};

// Subscribing could initialise CUDA before the program has chosen its devices, or has forked. So
// the driver is asked to call us when it starts.
void attach_when_cuda_starts() {
  CUcontext context;
  Dl_info library;
  if (const char* other = std::getenv(kInjectionVariable); other && *other) {
    hook::give_up(std::string("a profiler holds CUPTI (") + kInjectionVariable + " is set)");
  } else if (driver().cuCtxGetCurrent(&context) == CUDA_ERROR_NOT_INITIALIZED &&
             dladdr(reinterpret_cast<void*>(&driver_version), &library)) {
    setenv(kInjectionVariable, library.dli_fname, 1);
  } else {
    hook::attach(*g_cupti_path);
  }
}

bool is_this_library(const char* path) {
  return path && std::string_view(path).ends_with("/liboversub.so");
}

}  // namespace

int driver_version() {
  int version = 0;
  driver().cuDriverGetVersion(&version);
  return version;
}

void start(const PagerOptions& options, const std::string& cupti_path) {
  if (g_cupti_path) return Session::instance().configure(options, nullptr);
  g_cupti_path = new std::string(cupti_path);
  Session::instance().configure(options, [] {
    hook::attach(*g_cupti_path);
    std::string problem = hook::problem();
    Ledger::instance().host_pins_reported = problem.empty() && g_attached_from_the_start;
    return problem;
  });
  if (is_this_library(std::getenv(kInjectionVariable)))
    unsetenv(kInjectionVariable);  // A parent's.
  attach_when_cuda_starts();
}

}  // namespace oversub::runtime

// The driver calls this from cuInit. In a child that inherited the variable it does nothing.
extern "C" int InitializeInjection() {
  if (const std::string* path = oversub::runtime::g_cupti_path) {
    oversub::hook::attach(*path);
    oversub::runtime::g_attached_from_the_start = true;
  }
  return 1;
}
