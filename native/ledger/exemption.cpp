#include "ledger/exemption.h"

#include <atomic>

namespace oversub {
namespace {

// Read in malloc and in a signal handler, where the other TLS models could allocate.
[[gnu::tls_model("initial-exec")]] constinit thread_local std::atomic<int> t_exemptions{0};

void add_exemptions(int count) {
  std::atomic_signal_fence(std::memory_order_seq_cst);
  t_exemptions.store(t_exemptions.load(std::memory_order_relaxed) + count,
                     std::memory_order_relaxed);
  std::atomic_signal_fence(std::memory_order_seq_cst);
}

}  // namespace

void exempt_this_thread() { add_exemptions(1); }

bool this_thread_is_exempt() { return t_exemptions.load(std::memory_order_relaxed) > 0; }

Exemption::Exemption() { add_exemptions(1); }

Exemption::~Exemption() { add_exemptions(-1); }

}  // namespace oversub
