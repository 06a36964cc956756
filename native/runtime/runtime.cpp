#include "runtime/runtime.h"

#include <dlfcn.h>

#include <cstdlib>

#include "hook/hook.h"
#include "hook/pointer_tables.h"
#include "hook/session.h"
#include "ledger/exemption.h"

extern "C" int InitializeInjection();

namespace oversub::runtime {
namespace {

constexpr const char* kInjectionVariable = "CUDA_INJECTION64_PATH";

std::atomic<const std::string*> g_cupti_path{nullptr};
std::atomic<bool> g_attached_from_the_start{false};

CUcontext current_context() {
  CUcontext context = nullptr;
  driver().cuCtxGetCurrent(&context);
  return context;
}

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

bool needs_adapters() {
  Session& session = Session::instance();
  if ((session.pager() || session.managed()) && session.hooked()) return false;
  const Exemption exemption;
  const OwnCalls own;
  const CUcontext context = current_context();
  return (session.open_managed(context) || session.open(context)) && !session.hooked();
}

CUdeviceptr allocate_unhooked(Bytes size) {
  const Exemption exemption;
  const OwnCalls own;
  Session& session = Session::instance();
  if (ManagedMemory* memory = session.managed()) {
    if (const auto address = session.allocate(*memory, size)) return *address;
  }
  Pager* pager = session.open(current_context());
  return pager ? session.allocate(*pager, size) : 0;
}

bool free_unhooked(CUdeviceptr address) {
  if (ManagedMemory* memory = Session::instance().managed();
      memory && !Session::instance().hooked()) {
    const Exemption exemption;
    const OwnCalls own;
    if (memory->free(address)) return true;
  }
  Pager* pager = Session::instance().pager();
  if (!pager || Session::instance().hooked() || !pager->table().extent_of(address)) return false;
  const Exemption exemption;
  const OwnCalls own;
  // With no hook there are no fences, so wait as the driver's own free would.
  const InContext current(pager->gpu().context());
  driver().cuCtxSynchronize();
  return pager->free(address);
}

void block_freed(Extent block, std::optional<std::uint64_t> ticket) {
  Pager* pager = Session::instance().pager();
  if (!pager || block.size < kSmallestPaged) return;
  const Exemption exemption;
  pager->block_freed(block, ticket);
}

std::uint64_t block_reused(Extent block) {
  Pager* pager = Session::instance().pager();
  if (!pager) return 0;
  const Exemption exemption;
  PointerTables::instance().forget(block);
  // Both pools cut blocks this small from segments of their own, which are never dead whole.
  return block.size > kMiB ? pager->block_reused(block) : 0;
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
