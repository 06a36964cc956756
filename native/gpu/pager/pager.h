#pragma once

#include <condition_variable>
#include <deque>
#include <functional>
#include <limits>
#include <mutex>
#include <span>
#include <thread>
#include <unordered_map>
#include <utility>

#include "base/clock.h"
#include "budget/gpu_share.h"
#include "gpu/pager/host_tier_share.h"
#include "gpu/pager/mover.h"
#include "gpu/pager/options.h"
#include "gpu/pager/planner.h"
#include "gpu/pager/scanner.h"
#include "gpu/pager/write_log.h"
#include "policy/thrashing.h"

namespace oversub {

// A range of addresses that a call may touch.
struct Operand {
  enum class Use : std::uint8_t {
    kDense,     // Wanted on the GPU.
    kStreamed,  // Gone through once: as cheap over the bus, unless it is used again soon.
    kSparse,    // Only about `touched` bytes of it: cheaper over the bus, until that adds up.
    kListed,    // Named by a pointer table that may be out of date.
  };

  Extent extent;
  Use use = Use::kDense;
  Bytes touched = 0;
};

// The operands of a call that is inside the driver. Reused from call to call.
struct Lease {
  // Set by the caller.
  Timeline* stream = nullptr;
  std::span<const Place> places;
  const void* kernel = nullptr;
  // That of BuiltTables before the operands were worked out, if they depend on it.
  std::optional<std::uint64_t> tables_version;

  std::vector<Want> wants;
  std::vector<std::size_t> streams;  // The wants that are streamed.
  Bytes bytes = 0;
  bool calm = false;            // It covers everything.
  bool open = false;            // The pager has it in its list.
  bool leaves_on_host = false;  // An operand, for being used sparsely.
};

// A request that the tiers cannot serve. Nothing was changed, and the message says what would help.
class PagingError : public std::runtime_error {
 public:
  PagingError(const std::string& message, CUresult result)
      : std::runtime_error(message), status(result) {}
  CUresult status;
  Bytes oversized = 0;  // The size of a call's operands, if that is what was too much.
};

struct PagerStats {
  Bytes device_used = 0;
  Bytes device_peak = 0;
  Bytes device_limit = 0;
  Bytes allocated = 0;
  Traffic moved;
  bool spilled = false;
  double stalled_seconds = 0;
};

struct SharedFrame {
  Gpu::Handle handle;
  Bytes size;
};

struct MemoryInfo {
  Bytes free;
  Bytes total;
};

// Paged memory on one GPU. Thread-safe. It waits only with its lock released, and never for ever.
// Callers on the program's threads hold an OwnCalls, except around `acquire` and `release`.
class Pager {
 public:
  // For the current context. Throws std::exception if it cannot have paged memory.
  explicit Pager(const PagerOptions& options);
  // Only after `stop` has returned true.
  ~Pager();

  const Gpu& gpu() const { return gpu_; }
  const Table& table() const { return table_; }  // Only its lock-free calls.
  Fences& fences() { return fences_; }
  void configure(const PagerOptions& options);
  // Ends our threads. False if a move would not finish.
  bool stop();
  // For the watchdog and for a forked child, so neither takes the lock.
  void wake() { scheduler_wanted_.notify_one(); }
  void close_in_child() { spill_.close_in_child(); }

  // pager_memory.cpp
  CUdeviceptr allocate(Bytes size);
  // False if no allocation starts there. With `after`, it is freed in stream order, with no wait.
  // Otherwise all earlier work has finished, or `fences().failure()` says why it never will.
  bool free(CUdeviceptr address, std::optional<Fence> after = std::nullopt);
  // The allocation as the program asked for it, if `address` is inside.
  std::optional<Extent> requested_extent(CUdeviceptr address);
  // Memory that the driver holds for the program counts against the device budget.
  void count_driver_memory(std::int64_t change);
  // Makes `size` bytes free on the GPU for the driver. False if none could be.
  bool give_way(Bytes size);
  // What a program that asks is told, of the device budget or of all the tiers.
  MemoryInfo memory_info(MemGetInfo scope);

  // pager_calls.cpp
  // Maps and pins all the operands at once, or throws PagingError. False, with nothing pinned, if a
  // table has been found since they were worked out.
  bool acquire(std::span<const Operand> operands, Lease& lease);
  // While everything is on the GPU, a call need not say what it uses. Takes no lock.
  bool acquire_if_calm(Lease& lease);
  // Turns the pins into a fence on `stream`, or just drops them if the call failed.
  void release(Lease& lease, Timeline* stream);
  bool is_on_device(Extent extent);
  // The size of the chunks that these ranges touch: of all of them, or of those in one tier.
  Bytes footprint(std::span<const Extent> extents, std::optional<Tier> only = std::nullopt);

  // pager_hints.cpp
  void keep(Extent extent);
  void unkeep(Extent extent);
  void prefetch(Extent extent);
  void evict(Extent extent);
  void note_graph_use(CUdeviceptr address);
  // A framework's pool handed this block out, or took it back. The first returns a ticket; if that
  // is passed to the second, the news is dropped when the block has been handed out again since.
  std::uint64_t block_reused(Extent block);
  static std::uint64_t latest_ticket() { return tickets_; }
  bool handed_out_after(CUdeviceptr address, std::uint64_t ticket);
  void block_freed(Extent block, std::optional<std::uint64_t> ticket);
  // This new allocation is one pool's alone, and is dead whenever all its blocks have come back.
  void count_blocks(CUdeviceptr segment);
  // A calm call names a block that was freed, so its contents matter again.
  void revive(CUdeviceptr address);

  // pager_sharing.cpp
  // Keeps the allocation at `address` until it is freed, however often it is asked to.
  void hold(CUdeviceptr address);
  bool is_held(CUdeviceptr address);
  // Holds a whole allocation on the GPU and gives its frames, or throws PagingError.
  std::vector<SharedFrame> share(Extent whole);

  // pager_reports.cpp
  PagerStats stats();
  struct Frames {
    Bytes homes_on_device, spare_on_device, spare_on_host;
  };
  Frames frames();
  // What the operands of one call may add up to.
  Bytes operand_capacity();
  Bytes device_limit() const { return device_account_.limit(); }
  // Whether live data is more than GPU and host memory hold, or would be with `size` more.
  bool exceeds_memory() const { return exceeds_memory_; }
  bool would_exceed_memory(Bytes size);
  Bytes largest_allocation() const { return largest_allocation_; }
  // Whether some live chunk has ever been unmapped, so that a missed pointer could have faulted.
  bool has_left_unmapped() const { return has_left_unmapped_; }
  // The first broken invariant, or "" if all hold.
  std::string audit();

 private:
  // Far past any budget, and safe to add to.
  static constexpr Bytes kLargestRequest = Bytes{1} << 62;
  using Lock = std::unique_lock<std::mutex>;
  struct Scan;
  // A launch that may have built a table in one of these blocks.
  struct Suspect {
    const void* kernel;
    Fence fence;
    std::vector<Extent> blocks;
  };

  // pager.cpp
  Lock lock_eagerly();
  void plan();
  void wake_workers(Lock& lock, std::size_t moves_to_leave);
  void request_plan();
  void await_background(Lock& lock, const std::function<bool()>& done);
  void update_pressure();
  CUresult refresh_device_limit(Lock& lock);
  void schedule();
  void work(int slot);
  void poll_fences(Lock& lock);
  void shed_frames(Lock& lock, bool all_spare);

  // pager_memory.cpp
  void reserve_room(Lock& lock, Bytes size);
  void back(Lock& lock, Allocation& allocation, Tier tier, std::vector<FramePtr>& frames);
  void await_work(Lock& lock, const FenceSet& work);
  void await_reaping(Lock& lock, const Allocation* only);
  void reap(Lock& lock);
  Bytes spill_needed(Bytes data, Bytes HostNeed::* of_others) const;
  Bytes live_bytes() const { return allocated_ - pooled_; }

  // pager_calls.cpp
  bool is_worth_paging(Allocation& allocation, const Operand& operand);
  void let_streams_pass(Lease& lease);
  void collect(std::span<const Operand> operands, Lease& lease);
  void update_calm();
  void leave_calm_call();
  void await(Lock& lock, Demand& demand);
  void wait_until_met(Lock& lock, Demand& demand);

  // pager_tables.cpp
  void log_writes(const Lease& lease, Fence fence);
  void log_everything(const FenceSet& work);
  void examine_suspects(Lock& lock, const Lease& lease);
  // Runs the move with the lock released, unless a table may still lead queued work to its chunk.
  void carry_out(Lock& lock, Move& move, int slot);
  std::string scan(Lock& lock);
  std::vector<Extent> begin_scan();
  void add_to_scan(Scan& scan, WriteLog::Entry& entry);
  void read(Lock& lock, Scan& scan, std::span<const Extent> sought);
  bool await_users_of(std::span<const Extent> blocks);
  bool is_scanning() const { return scans_begun_ != scans_ended_; }
  bool is_exposed(const Chunk& chunk) const { return chunk.awaits_scan > scans_ended_; }
  bool is_being_read(const Chunk& chunk) const { return chunk.read_by_scan > scans_ended_; }

  // pager_hints.cpp
  std::span<Chunk> chunks_of(Extent extent);
  void set_pooled(Allocation& allocation, bool pooled);
  void change_keeps(Chunk& chunk, int keeps);

  // pager_sharing.cpp
  Bytes overflow_of(Bytes data) const;
  HostNeed host_need();
  GpuShare::Load load() const;
  void share_host_tier();

  // pager_reports.cpp
  Bytes capacity(Tier tier) const;
  Bytes movable_capacity(Tier tier) const;
  // The rest of the program still has to pass through the GPU.
  Bytes reserve_beside_keeps() const { return capacity(Tier::kDevice) / 4; }
  Bytes room_for_operands() const;
  Bytes host_spare() const { return options_.moves ? 2 * chunk_size_ : 0; }
  Duration patience() const { return options_.stall_timeout / 12; }
  enum class Lack { kMemory, kHost, kSpill, kDisk, kAddresses };
  std::string describe_tiers() const;
  std::string cure_for(Lack lack) const;
  std::string cure_for_operation() const;
  Bytes largest_request(Lack lack) const;
  PagingError cannot_allocate(Bytes size, Lack lack, const std::string& why = "") const;
  void watch_for_thrashing();
  PagingError no_room(const std::string& problem, const std::string& cure) const;

  Gpu gpu_;
  Account device_account_;
  GpuShare gpu_share_{uuid_of(gpu_.device()), device_account_};
  Seat seat_;
  SpillFile& spill_;
  Fences fences_;
  Mover mover_;

  std::mutex mutex_;
  PagerOptions options_;
  Bytes chunk_size_ = 0;
  Table table_;
  Residence residence_;
  Forecaster forecaster_;
  Planner planner_;
  ThrashMeter thrash_meter_;

  Scanner scanner_{gpu_.context(), table_.arena()};  // Belongs to the scan under way.
  WriteLog log_;
  std::uint64_t scans_begun_ = 0;
  std::uint64_t scans_ended_ = 0;
  bool found_table_ = false;  // The latest scan did.
  std::condition_variable scan_ended_;
  std::vector<Lease*> open_leases_;  // Those with places.
  std::vector<Suspect> suspects_;
  std::unordered_map<const void*, bool> builders_;  // By kernel.

  std::atomic<std::uint64_t> calls_{0};             // Calm ones count too, and take no lock.
  static std::atomic<std::uint64_t> tickets_;       // One operation may use several GPUs.
  std::deque<Demand*> demands_;                     // The first is being served.
  std::vector<std::shared_ptr<Allocation>> freed_;  // Waiting for their last users.
  int reaping_ = 0;
  int expelling_ = 0;
  Bytes allocated_ = 0;  // Promised to the program, whether backed yet or not.
  Bytes pooled_ = 0;     // The part of that which lies unused in a framework's pool.
  std::atomic<Bytes> largest_allocation_{0};
  std::atomic<bool> exceeds_memory_{false};
  std::atomic<bool> has_left_unmapped_{false};
  Bytes driver_memory_ = 0;
  Bytes kept_on_device_ = 0;
  Bytes kept_on_host_ = 0;
  std::uint64_t calls_posted_ = 0;
  Instant last_active_{};
  Instant device_limit_read_{};
  bool is_at_device_budget_ = false;  // Otherwise the GPU has less to give.
  Instant stalled_since_{};
  Duration stalled_{};
  bool spilled_ = false;
  // The latest move that failed for another reason than want of memory.
  std::string fault_;
  Instant fault_time_{};

  // Something is off the GPU or waiting, so fences are polled and moves planned.
  std::atomic<bool> pressured_{false};
  // The opposite, with no move left under way. Calls are only counted then, and when the calm ends,
  // every chunk stays pinned until those calls have left, and then waits for all their work.
  std::atomic<bool> calm_{false};
  std::atomic<int> calm_calls_{0};
  std::vector<Chunk*> pinned_for_calm_calls_;
  // Work that has once been waited for in vain, and how far it had come.
  FenceSet stuck_work_;
  std::uint64_t stuck_at_ = 0;
  bool scheduler_is_polling_ = false;
  bool plan_requested_ = false;
  Instant next_plan_{};
  bool stopping_ = false;
  std::condition_variable changed_;  // For callers: a move has finished or a fence has passed.
  std::condition_variable work_queued_;
  std::condition_variable scheduler_wanted_;
  int idle_workers_ = 0;
  std::vector<std::thread> workers_;
  std::thread scheduler_;
};

}  // namespace oversub
