#include "gpu/registry.h"

#include <cstdlib>

#include "base/exemption.h"
#include "base/fork_handlers.h"
#include "base/notice.h"
#include "gpu/failure.h"
#include "gpu/managed/charges.h"
#include "gpu/overflow_guard.h"

namespace oversub {
namespace {

// Our threads use the context for as long as the pager lives, even if the program lets go of it.
void retain_if_primary(CUcontext context) {
  CUdevice device = 0;
  driver().cuCtxGetDevice(&device);
  CUcontext primary = primary_context(device);
  if (primary == context) driver().cuDevicePrimaryCtxRetain(&primary, device);
}

void add(PagerStats& total, const PagerStats& part) {
  total.device_used += part.device_used;
  total.device_peak += part.device_peak;
  total.device_limit += part.device_limit;
  total.allocated += part.allocated;
  total.moved.to_device += part.moved.to_device;
  total.moved.to_host += part.moved.to_host;
  total.moved.to_spill += part.moved.to_spill;
  total.moved.from_spill += part.moved.from_spill;
  total.spilled |= part.spilled;
  total.stalled_seconds += part.stalled_seconds;
}

}  // namespace

GpuRegistry& GpuRegistry::instance() {
  static GpuRegistry& registry = *new GpuRegistry;
  return registry;
}

GpuRegistry::GpuRegistry() {
  on_fork(ForkStage::kGpu, {.in_child = [] { instance().after_fork_in_child(); }});
}

// The child has none of our threads, and our locks may be held, so its pagers are left alone.
void GpuRegistry::after_fork_in_child() {
  failure::forget_refusal();
  new (&peers_) Peers;
  if (!has_used_gpu_) {
    // Such a child can start CUDA itself, and page as its parent would have.
    new (&pagers()) Pagers;
    new (&mutex_) std::mutex;
    return;
  }
  forked_ = true;
  managed_ = nullptr;
  pagers().for_each([](Pager& pager) {
    pagers().set(pager.gpu().device(), nullptr);
    pager.close_in_child();
  });
}

void GpuRegistry::configure(const PagerOptions& options,
                            std::function<std::string()> hook_problem) {
  if (forked_) return;
  std::lock_guard lock(mutex_);
  options_ = options;
  options_->allow_oversized = allow_oversized_;
  mem_get_info_ = options.mem_get_info;
  ipc_ = options.ipc;
  if (hook_problem) hook_problem_ = std::move(hook_problem);
  apply_options();
}

void GpuRegistry::use_managed(const ManagedOptions& options) {
  if (forked_) return;
  std::lock_guard lock(mutex_);
  if (!std::exchange(managed_options_, options)) wants_managed_ = true;
}

void GpuRegistry::apply_options() {
  if (managed_) {
    const OwnCalls own;
    managed_.load()->configure(*options_);
  }
  pagers().for_each([&](Pager& pager) { pager.configure(pager_options()); });
}

PagerOptions GpuRegistry::pager_options() {
  PagerOptions options = *options_;
  options.beside_managed = overflowed_;
  if (overflowed_) options.device_budget = Amount{managed_.load()->share_gpu()};
  return options;
}

void GpuRegistry::allow_oversized(bool allow) {
  if (forked_) return;
  const Exemption exemption;
  std::lock_guard lock(mutex_);
  allow_oversized_ = allow;
  if (options_) options_->allow_oversized = allow;
  apply_options();
}

Pager* GpuRegistry::open(CUcontext context) {
  if (Pager* pager = pagers().of_context(context)) return pager;
  if (!context || forked_) return nullptr;

  std::lock_guard lock(mutex_);
  if (Pager* pager = pagers().of_context(context)) return pager;
  if (!options_ || (managed_options_ && !managed_options_->overflows)) return nullptr;
  // Paged memory takes the overflow of managed memory only in that memory's own context.
  if (managed_ && !serves(context)) return nullptr;
  if (!pagers().of_device(device_of(context))) return make_pager();
  tell_of_other_context();
  return nullptr;
}

void GpuRegistry::tell_of_other_context() {
  if (std::exchange(told_of_other_context_, true)) return;
  alert(managed_ ? "only the first GPU context that allocates gets managed memory; others keep "
                   "the driver's own"
                 : "on each GPU, only the first context that allocates is paged; others keep the "
                   "driver's own memory");
}

bool GpuRegistry::serves(CUcontext context) const {
  const KeepAlive alive;
  const ManagedMemory* memory = managed_;
  return pagers().of_context(context) || (memory && memory->context() == context);
}

// The reason that the hook cannot be used, the first time that this is asked; otherwise "".
std::string GpuRegistry::check_hook() {
  if (!hook_problem_) return "";
  const std::string problem = std::exchange(hook_problem_, nullptr)();
  hooked_ = problem.empty();
  return problem;
}

ManagedMemory* GpuRegistry::open_managed(CUcontext context) {
  if (!wants_managed_ || forked_ || !context) return nullptr;
  if (ManagedMemory* memory = managed_; memory && memory->context() == context) return memory;

  std::lock_guard lock(mutex_);
  if (!managed_ && wants_managed_ && options_) {
    if (const std::string problem = check_hook(); !problem.empty()) {
      alert(problem + ", so managed memory beyond the GPU's moves only on faults, and the " +
            "program's own managed allocations are not counted");
    }
    try {
      has_used_gpu_ = true;
      managed_ = new ManagedMemory(*options_, *managed_options_, hooked_);
      retain_if_primary(context);
    } catch (const std::exception& error) {
      wants_managed_ = false;
      alert(std::string(managed_options_->overflows
                            ? "paged memory is used instead: "
                            : "GPU memory is left to the driver, with no budget: ") +
            error.what());
    }
  }
  ManagedMemory* memory = managed_;
  if (!memory || memory->context() == context) return memory;
  tell_of_other_context();
  return nullptr;
}

Pager* GpuRegistry::make_pager() {
  if (const std::string problem = check_hook(); !problem.empty()) {
    alert(problem + ", so memory is placed statically: nothing moves or reaches the disk, and " +
          "what overflows the GPU is read from host memory");
  }
  PagerOptions options = pager_options();
  options.moves &= hooked_;
  try {
    has_used_gpu_ = true;
    auto* pager = new Pager(options);
    retain_if_primary(pager->gpu().context());
    Ledger::instance().on_host_pressure = [] {
      const KeepAlive alive;
      pagers().for_each(std::mem_fn(&Pager::wake));
    };
    // Registered after the driver's own exit handlers, so it runs before them.
    [[maybe_unused]] static const int registered =
        std::atexit([] { pagers().for_each(std::mem_fn(&Pager::stop)); });
    pagers().set(pager->gpu().device(), pager);
    peers_.admit_all();
    return pager;
  } catch (const std::exception& error) {
    if (std::exchange(unavailable_, error.what()) != error.what()) {
      alert("GPU memory is left to the driver, with no paging and no budget: " + unavailable_);
    }
    return nullptr;
  }
}

void GpuRegistry::close(CUcontext context) {
  if (forked_) return;
  std::unique_lock lock(mutex_);
  ManagedMemory* memory = nullptr;
  if (managed_ && managed_.load()->context() == context) {
    memory = managed_.exchange(nullptr);
    overflowed_ = false;
  }
  Pager* pager = pagers().of_context(context);
  if (pager) {
    pagers().set(pager->gpu().device(), nullptr);
    peers_.forget(pager->gpu().device());
    if (!pagers().first()) failure::clear_poison();
  }
  if (!memory && !pager) return;
  const Duration patience = options_->stall_timeout;
  // Those that still use them may call the registry, or be waiting in the pager until it stops.
  lock.unlock();
  const bool stopped = pager && pager->stop();
  if (!pagers().await_users(patience)) return;
  delete memory;
  if (!stopped) return;
  driver().cuCtxSynchronize();  // Running work must not lose its memory.
  pager->~Pager();              // Its memory is never reused, because its address identifies it.
}

void GpuRegistry::for_each_pager(const std::function<void(Pager&)>& visit) {
  if (forked_) return;
  const Exemption exemption;
  std::lock_guard lock(mutex_);
  pagers().for_each(visit);
}

PagerStats GpuRegistry::stats() {
  if (forked_) return {};
  const Exemption exemption;  // The watchdog must not pause a thread that holds the pager's lock.
  std::lock_guard lock(mutex_);
  PagerStats total;
  pagers().for_each([&](Pager& pager) { add(total, pager.stats()); });
  if (!managed_) return total;
  const PagerStats managed = managed_.load()->stats();
  total.device_used += managed.device_used;
  total.device_limit = managed.device_limit + (overflowed_ ? total.device_limit : 0);
  // Managed memory had the whole GPU at its peak, and the pager only what it gave up later.
  total.device_peak = std::max({total.device_peak, managed.device_peak, total.device_used});
  total.allocated += managed.allocated;
  total.moved.to_device += managed.moved.to_device;
  total.moved.to_host += managed.moved.to_host;
  total.spilled |= managed.spilled;
  total.stalled_seconds += managed.stalled_seconds;
  return total;
}

std::optional<CUdeviceptr> GpuRegistry::allocate(ManagedMemory& memory, Bytes size,
                                                 std::optional<CUstream> stream) {
  std::unique_lock lock(mutex_);
  const bool overflows = managed_options_->overflows;
  lock.unlock();
  try {
    if (const CUdeviceptr address = memory.allocate(size, overflows, stream)) return address;
  } catch (const std::exception& error) {
    failure::refuse("cannot allocate " + format_bytes(size) + ": " + error.what());
    return 0;
  }
  if (!overflows) {
    failure::refuse(managed::Charges::instance().explain_refusal(size) +
                    ", or use paged memory (--memory paged).");
    return 0;
  }
  lock.lock();
  if (managed_ == &memory && !std::exchange(overflowed_, true)) {
    alert(
        "managed memory has taken its share of the host budget, so further arrays are in paged "
        "memory: the CPU cannot touch them, and kernels must be given their addresses. Set "
        "OVERSUB_OVERFLOW=refuse to get an error instead");
    apply_options();
  }
  return std::nullopt;
}

CUdeviceptr GpuRegistry::allocate(Pager& pager, Bytes size, const Timeline* stream) {
  if (overflow_guard().refuses() && pager.would_exceed_memory(size)) {
    overflow_guard().refused = true;
    return 0;
  }
  try {
    return pager.allocate(size, stream);
  } catch (const std::exception& error) {
    failure::refuse(error.what());
    return 0;
  }
}

}  // namespace oversub
