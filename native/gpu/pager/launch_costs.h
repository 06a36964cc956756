#pragma once

#include <functional>
#include <mutex>
#include <unordered_map>

#include "gpu/pager/lease.h"
#include "gpu/pager/table.h"
#include "policy/bus_cost.h"

namespace oversub {

// Times launches that name a large allocation, to find those that touch little of it: a gather, a
// few experts of many, a slice. Thread-safe, and never waits for the GPU.
//
// A kernel that builds a table of pointers is timed together with the kernels that use the table,
// since its operands are placed for their sake.
class LaunchCosts {
  struct Kind;

 public:
  // Where some operands are, and how fast they could be loaded.
  struct Placement {
    Bytes on_host;
    double bytes_per_second;
  };
  using Locate = std::function<Placement(std::span<const Extent>)>;

  // One launch, from `judge` to `finish`. Reused from call to call.
  class Launch {
    friend LaunchCosts;
    Kind* kind = nullptr;  // Null unless it is to be timed.
    bool is_trial = false;
    bool is_running = false;
    std::vector<Extent> largest;
  };

  LaunchCosts(const Table& table, Locate locate) : table_(table), locate_(std::move(locate)) {}

  // Before the operands are acquired: corrects their `touched`.
  void judge(Launch& launch, std::span<Operand> operands, std::uint64_t threads, Lease& lease);
  // Once they are in place, and once the driver has taken the launch or refused it.
  void start(Launch& launch, const Lease& lease, CUstream stream);
  void finish(Launch& launch, const Lease& lease, CUstream stream, bool ran);

 private:
  // A pair of events around one launch, or around a builder and the users of its table.
  struct Timing {
    enum State { kIdle, kRecording, kAwaitingUsers, kStopped } state = kIdle;
    Event start, stop;
    Instant started{}, stopped{};  // On the CPU.
    Placement placement{};
    Bytes size = 0;
    bool is_trial = false;
    bool is_void = false;
    // Of a builder.
    const void* kernel = nullptr;
    const Timeline* stream = nullptr;
    std::vector<Extent> tables;
    int launches_to_wait = 0;
  };
  // Launches of one kernel, with about as many threads and operands of about the same sizes.
  struct Kind {
    BusCost bus;
    bool builds_table = false;
    Timing timing;
  };

  Kind* kind_of(std::uint64_t key);
  void read(Kind& kind);
  void follow_builder(const Lease& lease, CUstream stream);
  static bool record(Event& event, CUstream stream);

  const Table& table_;
  const Locate locate_;
  std::mutex mutex_;  // Not held while recording, which can block behind a full stream.
  std::unordered_map<std::uint64_t, Kind> kinds_;
  std::atomic<Kind*> builder_{nullptr};  // The one that awaits users.
};

}  // namespace oversub
