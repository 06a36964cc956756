#include "hook/session.h"

#include <pthread.h>

#include <cstdlib>

#include "common/notice.h"
#include "hook/crossing.h"
#include "ledger/exemption.h"

namespace oversub {
namespace {

// Our threads use the context for as long as the pager lives, even if the program lets go of it.
void retain_if_primary(const Gpu& gpu) {
  CUcontext primary = primary_context(gpu.device());
  if (primary == gpu.context()) driver().cuDevicePrimaryCtxRetain(&primary, gpu.device());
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
    if (Pager* pager = instance().pager_.exchange(nullptr)) pager->close_in_child();
  });
}

void Session::configure(const PagerOptions& options, std::function<std::string()> hook_problem) {
  if (forked_) return;
  std::lock_guard lock(mutex_);
  options_ = options;
  options_->allow_oversized = allow_oversized_;
  if (hook_problem) hook_problem_ = std::move(hook_problem);
  if (pager_) pager_.load()->configure(*options_);
}

void Session::allow_oversized(bool allow) {
  if (forked_) return;
  const Exemption exemption;
  std::lock_guard lock(mutex_);
  allow_oversized_ = allow;
  if (options_) options_->allow_oversized = allow;
  if (pager_) pager_.load()->configure(*options_);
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
  if (!pager_ && options_) pager_ = make_pager();
  pager = pager_;
  if (!pager || pager->gpu().context() == context) return pager;
  if (!std::exchange(told_of_other_context_, true)) {
    alert(
        "only the first GPU context that allocates is paged; others keep the driver's own "
        "memory, and have no peer access to paged memory");
  }
  return nullptr;
}

Pager* Session::make_pager() {
  if (hook_problem_) {
    const std::string problem = std::exchange(hook_problem_, nullptr)();
    hooked_ = problem.empty();
    if (!hooked_) {
      alert(problem + ", so memory is placed statically: nothing moves or reaches the disk, and " +
            "what overflows the GPU is read from host memory");
    }
  }
  PagerOptions options = *options_;
  options.moves &= hooked_;
  try {
    auto* pager = new Pager(options);
    retain_if_primary(pager->gpu());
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
  return pager_ ? pager_.load()->stats() : PagerStats{};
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
      "pointer where oversub cannot see it: call oversub.keep() on that array, or use "
      "--profile static, under which nothing moves");
}

}  // namespace oversub
