#pragma once

#include <atomic>
#include <cstdint>
#include <mutex>
#include <set>
#include <span>
#include <string>
#include <vector>

#include "base/clock.h"
#include "budget/ledger.h"

namespace oversub {

// A private, unlinked file of 2 MiB blocks. A chunk's blocks need not be adjacent, so no order of
// use can fragment it. Disk space is charged and reserved before it is written. Thread-safe.
// Failures throw std::system_error. A write that returns is on the disk.
//
// Some filesystems, such as ZFS, only pretend to reserve, and need new space for each rewrite.
// There the disk's free space limits the file, and stale blocks are freed to make room.
class SpillFile {
 public:
  using Blocks = std::vector<std::uint32_t>;

  // The file is made on first use. An empty `folder` turns the tier off.
  SpillFile(std::string folder, Account& account) : folder_(std::move(folder)), account_(account) {}
  ~SpillFile();

  const std::string& folder() const { return folder_; }
  Bytes used() const { return used_; }
  Bytes reserved() const { return reserved_; }
  // What `take` can still give.
  Bytes room() const;
  // The same, but only what is reserved if the file has just failed to grow.
  Bytes sure_room() const;

  // Grows the reservation to at least `total`.
  void reserve(Bytes total);
  // Returns free space to the disk, down to a reservation of `total`.
  void trim(Bytes total);

  Blocks take(Bytes size);
  void give(Blocks& blocks);

  // `data` and `changes` are aligned for direct I/O. The blocks already hold the rest of `data`.
  void write(const Blocks& blocks, std::byte* data, std::span<const Span> changes);
  void read(const Blocks& blocks, std::byte* data);

  // For a forked child, which must not keep the parent's disk space alive. Takes no lock.
  void close_in_child();

 private:
  // Bytes that are adjacent both in memory and in the file.
  struct Run {
    std::byte* data;
    Bytes offset, size;
  };

  static std::vector<Run> runs_of(const Blocks& blocks, std::byte* data,
                                  std::span<const Span> parts);
  void open();
  void grow(Bytes bytes);
  void measure_disk() const;
  void free_stale_space(const Blocks& being_replaced);
  void transfer(std::span<const Run> runs, bool writing);

  const std::string folder_;
  Account& account_;
  std::atomic<int> descriptor_{-1};
  std::atomic<Bytes> used_{0};
  std::atomic<Bytes> reserved_{0};

  std::atomic<Instant> grows_again_at_{};
  std::atomic<bool> reservations_hold_{true};
  // Unless they do: the disk space that the file has, and what is free, when last measured.
  mutable std::atomic<Bytes> reach_{0};
  mutable std::atomic<Instant> measured_at_{};

  // A failed write-back is reported once, to whoever syncs first, so only one writer may wait for
  // it.
  std::mutex buffered_write_;

  std::mutex mutex_;
  std::set<std::uint32_t> free_;   // Reserved on disk.
  std::set<std::uint32_t> holes_;  // Below `end_`, with no disk space behind them.
  std::uint32_t end_ = 0;
};

}  // namespace oversub
