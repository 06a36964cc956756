#pragma once

#include <atomic>
#include <cstdint>

#include "common/bytes.h"

namespace oversub {

// One budget: charge first, then allocate, and refund on every failure path. Thread-safe.
class Account {
 public:
  // False, and nothing changes, if `bytes` more would pass the limit.
  [[nodiscard]] bool charge(Bytes bytes);
  void refund(Bytes bytes);

  void set_limit(Bytes limit) { limit_ = limit; }
  // Use that counts against the limit but was seen rather than charged, such as the program's RSS.
  // `yielding` is more such use, but of a cache that shrinks as charges grow.
  void set_observed(Bytes bytes, Bytes yielding = 0);

  Bytes limit() const { return limit_; }
  Bytes charged() const { return charged_; }
  Bytes observed() const { return observed_; }
  Bytes used() const { return charged() + observed() + yielding_; }
  Bytes room() const { return excess(limit(), used()); }
  Bytes overdraft() const { return excess(used(), limit()); }
  Bytes peak_charged() const { return peak_charged_; }
  Bytes peak_used() const { return peak_used_; }

 private:
  std::atomic<Bytes> limit_{0};
  std::atomic<Bytes> charged_{0};
  std::atomic<Bytes> observed_{0};
  std::atomic<Bytes> yielding_{0};
  std::atomic<Bytes> peak_charged_{0};
  std::atomic<Bytes> peak_used_{0};
};

// The host and spill budgets of this process. Each GPU's budget is an Account of its own.
struct Ledger {
  // Charged: the pager's pinned chunks, which show in no RSS. Observed: all else that we hold.
  Account host;
  // Charged: disk space that is reserved in spill files.
  Account spill;

  // The pager keeps this much of the host budget free where it can, sending chunks to the file if
  // need be, so that the program can grow between two readings of its size.
  std::atomic<Bytes> host_slack{0};

  // Called, if set, when `host.room()` is below `host_slack`. Asks the pager to give memory back;
  // does not block or allocate.
  std::atomic<void (*)()> on_host_pressure{nullptr};

  // Charged bytes that the CPU has mapped just now, and that RSS may therefore count a second time.
  // Add before mapping, and subtract after unmapping.
  std::atomic<Bytes> host_cpu_mapped{0};

  // The part of `host.charged()` that is managed memory. Unlike chunks, its pages are charged to
  // the cgroup, and are in RSS whenever the CPU maps them.
  std::atomic<Bytes> host_managed{0};

  // Set by the watchdog: brings `host.observed` up to date, and starts the ladder if room is short.
  std::atomic<void (*)()> observe_host{nullptr};

  // Set by the hook if it calls `prepare_to_pin` for all memory that the program registers with the
  // driver. Until then, ordinary memory of a process that uses a GPU is never moved to a file.
  std::atomic<bool> host_pins_reported{false};
  std::atomic<bool (*)(const void* start, Bytes size)> on_host_pin{nullptr};

  // Counts the times that the frameworks' pools should have been emptied; the governor polls it.
  std::atomic<std::uint64_t> host_shortages{0};

  // Never destroyed, so that it is safe to use while the process exits.
  static Ledger& instance();
};

}  // namespace oversub
