#include "gpu/failure.h"

#include "base/notice.h"
#include "base/observers.h"
#include "gpu/pagers.h"

namespace oversub::failure {
namespace {

constinit std::atomic<std::string*> g_refusal{nullptr};
constinit std::atomic<CUresult> g_poison{CUDA_SUCCESS};
constinit std::atomic<bool> g_fault_claimed{false};

}  // namespace

void refuse(const std::string& reason) {
  const bool lists_holders = reason.find('\n') != reason.npos;
  const std::string holders = lists_holders ? "" : observers().describe_gpu_holders();
  delete g_refusal.exchange(new std::string(reason + holders));
}

std::string take_refusal() {
  const std::unique_ptr<std::string> reason(g_refusal.exchange(nullptr));
  return reason ? std::move(*reason) : "";
}

void forget_refusal() { g_refusal = nullptr; }

void poison(const std::string& reason, CUresult status) {
  CUresult healthy = CUDA_SUCCESS;
  if (!g_poison.compare_exchange_strong(healthy, status) || status == CUDA_ERROR_DEINITIALIZED)
    return;
  // Before the lines that list the holders.
  const std::string text =
      std::string(reason).insert(std::min(reason.find('\n'), reason.size()),
                                 " The operation was cancelled, so all further GPU work fails.");
  status == CUDA_ERROR_OUT_OF_MEMORY ? alert_out_of_memory(text) : alert(text);
}

CUresult poisoned() { return g_poison; }

void clear_poison() { g_poison = CUDA_SUCCESS; }

bool claim_fault() {
  return pagers().find(std::mem_fn(&Pager::has_left_unmapped)) && !g_fault_claimed.exchange(true);
}

}  // namespace oversub::failure
