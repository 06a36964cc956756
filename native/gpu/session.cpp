#include "gpu/session.h"

#include <pthread.h>

#include <cstdlib>

#include "base/exemption.h"
#include "base/notice.h"
#include "base/observers.h"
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

Session& Session::instance() {
  static Session& session = *new Session;
  return session;
}

Session::Session() {
  // The child has none of our threads, and our locks may be held, so its pagers are left alone.
  pthread_atfork(nullptr, nullptr, [] {
    if (!instance().has_used_gpu_) {
      // Such a child can start CUDA itself, and page as its parent would have.
      new (&pagers()) Pagers;
      new (&instance().mutex_) std::mutex;
      new (&instance().refusal_mutex_) std::mutex;
      return;
    }
    instance().forked_ = true;
    instance().managed_ = nullptr;
    pagers().for_each([](Pager& pager) {
      pagers().set(pager.gpu().device(), nullptr);
      pager.close_in_child();
    });
  });
}

void Session::configure(const PagerOptions& options, std::function<std::string()> hook_problem) {
  if (forked_) return;
  std::lock_guard lock(mutex_);
  options_ = options;
  options_->allow_oversized = allow_oversized_;
  mem_get_info_ = options.mem_get_info;
  ipc_ = options.ipc;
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
  pagers().for_each([&](Pager& pager) { pager.configure(pager_options()); });
}

PagerOptions Session::pager_options() {
  PagerOptions options = *options_;
  options.beside_managed = overflowed_;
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

void Session::tell_of_other_context() {
  if (std::exchange(told_of_other_context_, true)) return;
  alert(managed_ ? "only the first GPU context that allocates gets managed memory; others keep "
                   "the driver's own"
                 : "on each GPU, only the first context that allocates is paged; others keep the "
                   "driver's own memory");
}

bool Session::serves(CUcontext context) const {
  const KeepAlive alive;
  const ManagedMemory* memory = managed_;
  return pagers().of_context(context) || (memory && memory->context() == context);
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

Pager* Session::make_pager() {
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
    pagers().for_each([&](const Pager& each) { admit_peers(each.gpu()); });
    return pager;
  } catch (const std::exception& error) {
    if (std::exchange(unavailable_, error.what()) != error.what()) {
      alert("GPU memory is left to the driver, with no paging and no budget: " + unavailable_);
    }
    return nullptr;
  }
}

// A hook that came late, or not at all, may have missed the program enabling peer access. Then
// every GPU that is in use is let in.
void Session::admit_peers(const Gpu& gpu) {
  const bool saw_everything = hook_saw_cuda_start_ && Ledger::instance().host_pins_reported;
  int count = 0;
  driver().cuDeviceGetCount(&count);
  for (CUdevice peer = 0; peer < std::min(count, kMostGpus); ++peer) {
    if (peers_[gpu.device()] & only(peer) ||
        (!saw_everything && gpu.can_be_peer(peer) && primary_context(peer))) {
      gpu.access().admit(peer, PeerAccess::Reason::kEnabled);
    }
  }
}

CUresult Session::set_peer_access(CUdevice owner, CUdevice peer, bool enabled) {
  if (forked_ || owner == peer || peer < 0 || peer >= kMostGpus) return CUDA_SUCCESS;
  std::lock_guard lock(mutex_);
  enabled ? peers_[owner] |= only(peer) : peers_[owner] &= ~only(peer);
  const Pager* pager = pagers().of_device(owner);
  if (!pager) return CUDA_SUCCESS;
  if (enabled) return pager->gpu().access().admit(peer, PeerAccess::Reason::kEnabled);
  pager->gpu().access().dismiss(peer);
  return CUDA_SUCCESS;
}

GpuSet Session::peers_of(CUdevice owner) {
  std::lock_guard lock(mutex_);
  return peers_[owner];
}

void Session::close(CUcontext context) {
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
    peers_.erase(pager->gpu().device());
    if (!pagers().first()) poison_ = CUDA_SUCCESS;
  }
  if (!memory && !pager) return;
  const Duration patience = options_->stall_timeout;
  // Those that still use them may call the session, or be waiting in the pager until it stops.
  lock.unlock();
  const bool stopped = pager && pager->stop();
  if (!pagers().await_users(patience)) return;
  delete memory;
  if (!stopped) return;
  driver().cuCtxSynchronize();  // Running work must not lose its memory.
  pager->~Pager();              // Its memory is never reused, because its address identifies it.
}

void Session::for_each_pager(const std::function<void(Pager&)>& visit) {
  if (forked_) return;
  const Exemption exemption;
  std::lock_guard lock(mutex_);
  pagers().for_each(visit);
}

PagerStats Session::stats() {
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
  if (managed_ == &memory && !std::exchange(overflowed_, true)) {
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
  const bool lists_holders = reason.find('\n') != reason.npos;
  const std::string holders = lists_holders ? "" : observers().describe_gpu_holders();
  std::lock_guard lock(refusal_mutex_);
  refusal_ = reason + holders;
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
  // Before the lines that list the holders.
  alert(std::string(reason).insert(std::min(reason.find('\n'), reason.size()),
                                   " The operation was cancelled, so all further GPU work fails."));
}

bool Session::claim_fault() {
  return pagers().find(std::mem_fn(&Pager::has_left_unmapped)) && !fault_explained_.exchange(true);
}

}  // namespace oversub
