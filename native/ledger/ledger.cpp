#include "ledger/ledger.h"

namespace oversub {
namespace {

void raise_to(std::atomic<Bytes>& peak, Bytes value) {
  Bytes seen = peak;
  while (seen < value && !peak.compare_exchange_weak(seen, value)) {
  }
}

constinit Ledger g_ledger;

}  // namespace

bool Account::charge(Bytes bytes) {
  Bytes before = charged_;
  do {
    if (bytes > excess(limit(), before + observed() + yielding_)) return false;
  } while (!charged_.compare_exchange_weak(before, before + bytes));
  raise_to(peak_charged_, before + bytes);
  raise_to(peak_used_, used());
  return true;
}

void Account::refund(Bytes bytes) { charged_ -= bytes; }

void Account::set_observed(Bytes bytes, Bytes yielding) {
  yielding_ = yielding;
  observed_ = bytes;
  raise_to(peak_used_, used());
}

Ledger& Ledger::instance() { return g_ledger; }

}  // namespace oversub
