#pragma once

#include <sys/types.h>

#include <atomic>
#include <cstdint>
#include <span>
#include <stdexcept>
#include <string>

#include "base/clock.h"
#include "base/own_threads.h"
#include "base/wakeup.h"

// A file of shared memory in which each of several processes has a seat. Nobody ever waits for
// another member, so one that is stopped or killed at any moment blocks nothing.
//
// A seat belongs to whoever holds the kernel's lock on one byte of the file. The lock is held by a
// mapping, not a descriptor, so it survives close(), does not pass to a fork, and ends with exec or
// any death. It also means the same in every PID namespace.
namespace oversub {

inline constexpr std::uint32_t kMostSeats = 1024;

struct RosterHeader {
  // These two, and the lock on the first byte, stay as they are in every version.
  std::atomic<std::uint64_t> magic;
  std::uint32_t version;

  std::atomic<std::uint32_t> seats_used;  // the most there have been
  std::atomic<std::uint64_t> tenants;
  std::atomic<std::uint32_t> departures;
};

struct RosterSeat {
  std::atomic<std::uint64_t> tenant;  // 0 while vacant, and never the same twice
  std::atomic<Instant> seen_at;
  std::atomic<std::uint64_t> pid_namespace;
  std::atomic<pid_t> pid;

  // One that is stopped cannot be asked for anything.
  bool is_responsive(Instant now) const { return now - seen_at.load() < 1500ms; }
  // Whether `pid` means here what it means there.
  bool is_visible() const;
};

struct RosterError : std::runtime_error {
  using runtime_error::runtime_error;
};

// The folder that holds `path`, if it is this user's and closed to others. Otherwise "".
std::string private_folder_of(const std::string& path);

enum class Opening {
  kExisting,
  // Makes it anew unless a live process has it open.
  kAfresh,
};

// Never destroyed once a thread may have seen it. Only the constructor allocates.
class RosterFile {
 public:
  RosterFile(const RosterFile&) = delete;
  RosterFile& operator=(const RosterFile&) = delete;

  const std::string& path() const { return path_; }
  // With no path it is only memory, in which this process is alone. A fork is alone in a copy.
  bool is_private() const { return path_.empty(); }

  // Vacates the seats of the dead. Unless `thorough`, only those that have been silent are tried.
  void sweep(bool thorough);
  // Removes the file if no other process has it open. Our seat stays ours.
  void remove_if_last();
  static void remove_if_abandoned(const char* path);

 protected:
  struct Layout {
    std::uint32_t version;
    std::size_t header_size, seat_size;
  };

  RosterFile(std::string path, Layout, Opening);
  ~RosterFile() = default;

  // Null if all are taken.
  RosterSeat* claim_seat();
  void release_seat(RosterSeat*);
  void forget_seat() { seat_lock_ = nullptr; }
  RosterSeat& seat_at(std::size_t index) const;

  char* memory_ = nullptr;

 private:
  bool try_to_open(Opening);
  RosterSeat* occupy_seat(std::uint32_t index);
  void format(int fd);
  bool is_our_file(int fd) const;
  int open_again() const;
  void sweep_seats(bool thorough);
  std::size_t size() const { return layout_.header_size + kMostSeats * layout_.seat_size; }
  RosterHeader& head() const { return *reinterpret_cast<RosterHeader*>(memory_); }

  const std::string path_;
  const Layout layout_;
  int fd_ = -1;  // among oversub's own descriptors
  OwnLink link_;
  dev_t device_ = 0;
  ino_t inode_ = 0;
  void* presence_lock_ = nullptr;  // Forks share it.
  void* seat_lock_ = nullptr;
};

// `Header` extends RosterHeader and has a `kVersion`; `Member` extends RosterSeat. All zeroes is
// how each begins.
template <class Header, class Member>
class Roster : public RosterFile {
 public:
  Roster(std::string path, Opening opening)
      : RosterFile(std::move(path), {Header::kVersion, sizeof(Header), sizeof(Member)}, opening) {
    static_assert(sizeof(Header) % alignof(Member) == 0);
  }

  Header& header() const { return *reinterpret_cast<Header*>(memory_); }
  // Without a seat this is a stand-in, which no other process sees.
  Member& own() const { return *own_; }
  bool has_seat() const { return own_ != &stand_in_; }

  // `prepare` fills in what must be there before `own` returns it.
  template <class Prepare>
  bool take_seat(Prepare prepare) {
    if (has_seat()) return true;
    auto* seat = static_cast<Member*>(claim_seat());
    if (!seat) return false;
    prepare(*seat);
    own_ = seat;
    return true;
  }

  void leave() {
    if (has_seat()) release_seat(own_.exchange(&stand_in_));
    remove_if_last();
  }

  // The seat stays the parent's.
  void after_fork() {
    if (is_private()) own().tenant = 0;
    own_ = &stand_in_;
    forget_seat();
  }

  // Vacant ones too.
  std::span<Member> seats() const {
    return {static_cast<Member*>(&seat_at(0)), std::min(header().seats_used.load(), kMostSeats)};
  }

  template <class Visit>
  void for_each_other(Visit visit) const {
    for (Member& seat : seats()) {
      if (seat.tenant != 0 && &seat != own_) visit(seat);
    }
  }

 private:
  Member stand_in_{};
  std::atomic<Member*> own_{&stand_in_};
};

}  // namespace oversub
