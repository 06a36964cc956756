#include "hook/session.h"

#include <pthread.h>

#include <cstdlib>

#include "common/notice.h"
#include "hook/crossing.h"
#include "ledger/exemption.h"
#include "managed/charges.h"

namespace oversub {
namespace {

// Our threads use the context for as long as the pager lives, even if the program lets go of it.
void retain_if_primary(CUcontext context) {
  CUdevice device = 0;
  driver().cuCtxGetDevice(&device);
  CUcontext primary = primary_context(device);
  if (primary == context) driver().cuDevicePrimaryCtxRetain(&primary, device);
}

}  // namespace

Session& Session::instance() {
  static Session& session = *new Session;
  return session;
}

Session::Session() {
  // The child has none of our threads, and our locks may be held, so its pager is left untouched.
  pthread_atfork(nullptr, nullptr, [] {
    instance().forked_ = true;
    instance().managed_ = nullptr;
    if (Pager* pager = instance().pager_.exchange(nullptr)) pager->close_in_child();
  });
}

void Session::configure(const PagerOptions& options, std::function<std::string()> hook_problem) {
  if (forked_) return;
  std::lock_guard lock(mutex_);
  options_ = options;
  options_->allow_oversized = allow_oversized_;
  if (hook_problem) hook_problem_ = std::move(hook_problem);
  apply_options();
}

void Session::use_managed(const ManagedOptions& options) {
  if (forked_) return;
  std::lock_guard lock(mutex_);
  if (!std::exchange(managed_options_, options)) wants_managed_ = true;
}

void Session::apply_options() {
  if (managed_) {
    const OwnCalls own;
    managed_.load()->configure(*options_);
  }
  if (pager_) pager_.load()->configure(pager_options());
}

PagerOptions Session::pager_options() {
  PagerOptions options = *options_;
  if (overflowed_) options.device_budget = Amount{managed_.load()->share_gpu()};
  return options;
}

void Session::allow_oversized(bool allow) {
  if (forked_) return;
  const Exemption exemption;
  std::lock_guard lock(mutex_);
  allow_oversized_ = allow;
  if (options_) options_->allow_oversized = allow;
  apply_options();
}

Pager* Session::open(CUcontext context) {
  Pager* pager = pager_;
  if (pager && pager->gpu().context() == context) return pager;
  if (!context) return nullptr;
  if (forked_) {
    if (!told_of_fork_.exchange(true)) {
      alert("a forked process keeps the driver's own GPU memory, with no paging and no budget");
    }
    return nullptr;
  }

  std::lock_guard lock(mutex_);
  if (!pager_ && managed_options_ && !managed_options_->overflows) return nullptr;
  if (!pager_ && options_ && (!managed_ || serves(context))) pager_ = make_pager();
  pager = pager_;
  if (!pager || pager->gpu().context() == context) return pager;
  tell_of_other_context();
  return nullptr;
}

void Session::tell_of_other_context() {
  if (std::exchange(told_of_other_context_, true)) return;
  alert(managed_ ? "only the first GPU context that allocates gets managed memory; others keep "
                   "the driver's own"
                 : "only the first GPU context that allocates is paged; others keep the driver's "
                   "own memory, and have no peer access to paged memory");
}

bool Session::serves(CUcontext context) const {
  const Pager* pager = pager_;
  const ManagedMemory* memory = managed_;
  return (pager && pager->gpu().context() == context) || (memory && memory->context() == context);
}

// The reason that the hook cannot be used, the first time that this is asked; otherwise "".
std::string Session::check_hook() {
  if (!hook_problem_) return "";
  const std::string problem = std::exchange(hook_problem_, nullptr)();
  hooked_ = problem.empty();
  return problem;
}

ManagedMemory* Session::open_managed(CUcontext context) {
  if (!wants_managed_ || forked_ || !context) return nullptr;
  if (ManagedMemory* memory = managed_; memory && memory->context() == context) return memory;

  std::lock_guard lock(mutex_);
  if (!managed_ && wants_managed_ && options_) {
    if (const std::string problem = check_hook(); !problem.empty()) {
      alert(problem + ", so managed memory beyond the GPU's moves only on faults, and the " +
            "program's own managed allocations are not counted");
    }
    try {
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

Pager* Session::make_pager() {
  if (const std::string problem = check_hook(); !problem.empty()) {
    alert(problem + ", so memory is placed statically: nothing moves or reaches the disk, and " +
          "what overflows the GPU is read from host memory");
  }
  PagerOptions options = pager_options();
  options.moves &= hooked_;
  try {
    auto* pager = new Pager(options);
    retain_if_primary(pager->gpu().context());
    Ledger::instance().on_host_pressure = [] {
      if (Pager* current = instance().pager()) current->wake();
    };
    // Registered after the driver's own exit handlers, so it runs before them.
    [[maybe_unused]] static const int registered = std::atexit([] {
      if (Pager* current = instance().pager()) current->stop();
    });
    return pager;
  } catch (const std::exception& error) {
    if (std::exchange(unavailable_, error.what()) != error.what()) {
      alert("GPU memory is left to the driver, with no paging and no budget: " + unavailable_);
    }
    return nullptr;
  }
}

void Session::close(CUcontext context) {
  if (forked_) return;
  std::lock_guard lock(mutex_);
  if (managed_ && managed_.load()->context() == context) {
    delete managed_.exchange(nullptr);
    overflowed_ = false;
  }
  Pager* pager = pager_;
  if (!pager || pager->gpu().context() != context) return;
  pager_ = nullptr;
  poison_ = CUDA_SUCCESS;
  // The watchdog may be about to wake it, so its memory is never reused.
  if (!pager->stop()) return;
  driver().cuCtxSynchronize();  // Running work must not lose its memory.
  pager->~Pager();
}

PagerStats Session::stats() {
  if (forked_) return {};
  const Exemption exemption;  // The watchdog must not pause a thread that holds the pager's lock.
  std::lock_guard lock(mutex_);
  PagerStats total = pager_ ? pager_.load()->stats() : PagerStats{};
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

std::optional<CUdeviceptr> Session::allocate(ManagedMemory& memory, Bytes size,
                                             std::optional<CUstream> stream) {
  std::unique_lock lock(mutex_);
  const bool overflows = managed_options_->overflows;
  lock.unlock();
  try {
    if (const CUdeviceptr address = memory.allocate(size, overflows, stream)) return address;
  } catch (const std::exception& error) {
    refuse("cannot allocate " + format_bytes(size) + ": " + error.what());
    return 0;
  }
  if (!overflows) {
    refuse(managed::Charges::instance().explain_refusal(size) +
           ", or use paged memory (--memory paged, with driver 555 or newer).");
    return 0;
  }
  lock.lock();
  if (!std::exchange(overflowed_, true)) {
    alert(
        "managed memory has taken its share of the host budget, so further arrays are in paged "
        "memory: the CPU cannot touch them, and kernels must be given their addresses. Set "
        "OVERSUB_OVERFLOW=refuse to get an error instead");
    apply_options();
  }
  return std::nullopt;
}

CUdeviceptr Session::allocate(Pager& pager, Bytes size) {
  if (crossing().refuses() && pager.would_exceed_memory(size)) {
    crossing().refused = true;
    return 0;
  }
  try {
    return pager.allocate(size);
  } catch (const std::exception& error) {
    refuse(error.what());
    return 0;
  }
}

void Session::refuse(const std::string& reason) {
  std::lock_guard lock(refusal_mutex_);
  refusal_ = reason;
}

std::string Session::take_refusal() {
  if (forked_) return "";
  std::lock_guard lock(refusal_mutex_);
  return std::exchange(refusal_, "");
}

void Session::poison(const std::string& reason, CUresult status) {
  CUresult healthy = CUDA_SUCCESS;
  if (!poison_.compare_exchange_strong(healthy, status) || status == CUDA_ERROR_DEINITIALIZED)
    return;
  alert(reason + " The operation was cancelled, so all further GPU work fails.");
}

void Session::explain_fault() {
  Pager* pager = pager_;
  if (!pager || !pager->has_left_unmapped() || fault_explained_.exchange(true)) return;
  alert(
      "a GPU kernel touched unmapped memory. If the program runs without oversub, it keeps a "
      "pointer where oversub cannot see it: call oversub.keep() on that array, "
      "use --profile static, under which nothing moves, or use managed memory with "
      "`overflow: refuse` (--profile managed)");
}

}  // namespace oversub
