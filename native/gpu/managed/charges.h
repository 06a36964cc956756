#pragma once

#include <atomic>
#include <mutex>
#include <optional>
#include <string>
#include <unordered_map>

#include "base/bytes.h"
#include "budget/ledger.h"
#include "driver/driver.h"

namespace oversub::managed {

// What managed allocations take from the host budget, ours and the program's own alike. Each is
// charged whole, wherever its data is, because the driver keeps its host pages until it is freed.
// Thread-safe, and never destroyed.
class Charges {
 public:
  struct Entry {
    Bytes cost;
    CUcontext context;
  };

  static Charges& instance();
  static Bytes cost_of(Bytes size);

  // Charges `cost` if that leaves `reserve` of the budget, without having any data moved to disk.
  [[nodiscard]] bool charge(Bytes cost, Bytes reserve);
  // The same, after whatever can give memory back has done so.
  [[nodiscard]] bool charge_making_room(Bytes cost);
  void refund(Bytes cost);
  // The host budget has been set anew, so the limit in force can be taken at its word.
  void trust_limit() { trusted_limit_ = ~Bytes{0}; }
  // Why `size` bytes cannot be had, up to the cure.
  std::string explain_refusal(Bytes size);

  // Ties a charge to the allocation that it paid for.
  void attach(CUdeviceptr address, Entry entry);
  // Must come before the free, after which the address may be another allocation's.
  std::optional<Entry> detach(CUdeviceptr address);
  // Frees it through the driver, and refunds it. False if it is not charged.
  bool free(CUdeviceptr address);
  void refund_context(CUcontext context);
  bool empty() const { return total_ == 0 || forked_; }

 private:
  Charges();
  Bytes limit();

  std::mutex mutex_;
  std::unordered_map<CUdeviceptr, Entry> entries_;
  std::atomic<Bytes>& total_ = Ledger::instance().host_managed;
  std::atomic<Bytes> trusted_limit_{~Bytes{0}};
  std::atomic<bool> forked_{false};
};

}  // namespace oversub::managed
