#pragma once

#include <algorithm>
#include <atomic>
#include <chrono>
#include <cstdint>

#include "base/bytes.h"
#include "base/stopwatch.h"
#include "budget/host_claim.h"

namespace oversub {

template <class Value>
void raise_to(std::atomic<Value>& peak, Value value) {
  Value seen = peak;
  while (seen < value && !peak.compare_exchange_weak(seen, value)) {
  }
}

// One budget: charge first, then allocate, and refund on every failure path. Thread-safe.
class Account {
 public:
  // The budget that this account is one process's part of.
  enum class Shares { kNothing, kHost, kSpill };

  // The other processes of a shared budget.
  struct Others {
    Bytes charged = 0;
    Bytes observed = 0;
    Bytes still_to_pin = 0;
    // What they are entitled to, which may be more or less than they hold. It is more while this
    // process is idle.
    Bytes due = 0;
    Bytes due_if_busy = 0;
    // `all_claims` from before these figures were read.
    Bytes claims = 0;
  };

  // Hears of all that an account holds, from any thread, and may refuse a charge.
  class Overseer {
   public:
    virtual bool approve(Bytes held) = 0;
    virtual void note(Bytes held) = 0;

   protected:
    ~Overseer() = default;
  };

  constexpr Account() = default;
  constexpr explicit Account(Shares shares) : shares_(shares) {}

  // False, and nothing changes, if `bytes` more would pass the limit.
  [[nodiscard]] bool charge(Bytes bytes);
  void refund(Bytes bytes);

  void set_limit(Bytes limit) { limit_ = limit; }
  // What sets the limit, for messages. The text must last.
  void set_cause(const char* cause) { cause_ = cause; }
  // Use that counts against the limit but was seen rather than charged, such as the program's RSS.
  // `yielding` is more such use, but of a cache that shrinks as charges grow.
  void set_observed(Bytes bytes, Bytes yielding = 0);
  void set_others(const Others&);
  // The part of the limit that is spoken for: by a claim, or by a process yet to give it up.
  void set_withheld(Bytes bytes) { withheld_ = bytes; }
  void set_overseer(Overseer* overseer) { overseer_ = overseer; }
  // Tells the other processes what is charged.
  void publish();
  // For a forked child: the charges stay its parent's.
  void start_over();

  Bytes limit() const { return limit_; }
  const char* cause() const { return cause_; }

  // Of this process.
  Bytes charged() const { return charged_; }
  Bytes observed() const { return observed_; }
  Bytes own() const { return charged() + observed() + yielding_; }
  Bytes peak_charged() const { return peak_charged_; }
  Bytes own_peak() const { return own_peak_; }

  // Of the whole budget.
  Bytes others() const { return others_charged_ + others_observed_; }
  Bytes used() const { return own() + others(); }
  Bytes peak_used() const;

  Bytes room() const { return excess(limit(), taken() + withheld_); }
  // By how much there is less room than `slack`.
  Bytes shortfall(Bytes slack) const { return excess(taken() + slack, limit()); }
  Bytes overdraft() const { return shortfall(0); }
  // All that this process could have charged, once caches and other processes had given way.
  Bytes capacity() const { return excess(limit(), observed() + due_if_busy_); }

 private:
  Bytes left_to_others() const {
    return std::max<Bytes>(others() + others_to_pin_, due_) + new_claims_;
  }
  Bytes taken() const { return own() + left_to_others(); }
  bool add_if_room(Bytes bytes);
  void recount_others();
  bool is_kept_beside_others();
  void note_peaks();

  const Shares shares_ = Shares::kNothing;
  std::atomic<Overseer*> overseer_{nullptr};
  std::atomic<Bytes> limit_{0};
  std::atomic<const char*> cause_{""};
  std::atomic<Bytes> charged_{0};
  std::atomic<Bytes> observed_{0};
  std::atomic<Bytes> yielding_{0};
  std::atomic<Bytes> others_charged_{0};
  std::atomic<Bytes> others_observed_{0};
  std::atomic<Bytes> others_to_pin_{0};
  std::atomic<Bytes> due_{0};
  std::atomic<Bytes> due_if_busy_{0};
  std::atomic<Bytes> known_claims_{0};
  std::atomic<Bytes> new_claims_{0};
  std::atomic<Bytes> withheld_{0};
  std::atomic<Bytes> peak_charged_{0};
  std::atomic<Bytes> own_peak_{0};
  std::atomic<Bytes> peak_used_{0};
};

// This process's part in the host and spill budgets. Each GPU's budget is an Account of its own.
struct Ledger {
  // Charged: the pager's pinned chunks, which show in no RSS. Observed: all else that we hold.
  Account host{Account::Shares::kHost};
  // Charged: disk space that is reserved in spill files.
  Account spill{Account::Shares::kSpill};

  // The pager keeps this much of the host budget free where it can, sending chunks to the file if
  // need be, so that the program can grow between two readings of its size.
  std::atomic<Bytes> host_slack{0};

  // Called, if set, when `host.room()` is below `host_slack`. Asks the pager to give memory back;
  // does not block or allocate.
  std::atomic<void (*)()> on_host_pressure{nullptr};

  // Charged bytes that the CPU has mapped just now, and that RSS may therefore count a second time.
  // Add before mapping, and subtract after unmapping.
  std::atomic<Bytes> host_cpu_mapped{0};

  // The part of `host.charged()` that is ordinary pinned memory. It is in RSS, and in the cgroup.
  std::atomic<Bytes> host_in_rss{0};

  // Runs while the evictor of host arrays waits for the disk.
  Stopwatch evictor_at_disk;

  // The part of `host.charged()` that is managed memory. Unlike chunks, its pages are charged to
  // the cgroup, and are in RSS whenever the CPU maps them.
  std::atomic<Bytes> host_managed{0};

  Bytes host_charged_to_cgroup() const { return host_managed + host_in_rss; }

  // Set by the watchdog: brings `host.observed` up to date, and escalates if room is short.
  std::atomic<void (*)()> observe_host{nullptr};
  void observe() const {
    if (const auto call = observe_host.load()) call();
  }

  // Set by the watchdog: tells the other processes that this one is about to grow by so much.
  std::atomic<void (*)(Bytes)> expect_growth{nullptr};

  // Set by the hook if it calls `prepare_to_pin` for all memory that the program registers with the
  // driver. Until then, ordinary memory of a process that uses a GPU is never moved to a file.
  std::atomic<bool> host_pins_reported{false};
  std::atomic<bool (*)(const void* start, Bytes size, std::optional<HostClaim>&)> on_host_pin{
      nullptr};

  // Counts the times that the frameworks' pools should have been emptied; the governor polls it.
  std::atomic<std::uint64_t> host_shortages{0};

  // What the pagers hold that does not fit on their GPUs. Other processes make room for it.
  std::atomic<Bytes> host_overflow{0};

  // When the program was last seen at work. Other processes take the room of an idle one.
  std::atomic<std::chrono::steady_clock::time_point> busy_at{};
  void note_busy() { busy_at = std::chrono::steady_clock::now(); }
  bool is_busy() const;

  // Never destroyed, so that it is safe to use while the process exits.
  static Ledger& instance();
};

}  // namespace oversub
