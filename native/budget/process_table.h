#pragma once

#include <sys/types.h>

#include <atomic>
#include <cstdint>
#include <span>
#include <stdexcept>
#include <string>

#include "base/clock.h"
#include "base/descriptor.h"
#include "base/own_threads.h"
#include "base/wakeup.h"

// A file of shared memory in which each of several processes has a slot. Nobody ever waits for
// another member, so one that is stopped or killed at any moment blocks nothing.
//
// A slot belongs to whoever holds the kernel's lock on one byte of the file. The lock is held by a
// mapping, not a descriptor, so it survives close(), does not pass to a fork, and ends with exec or
// any death. It also means the same in every PID namespace.
namespace oversub {

inline constexpr std::uint32_t kMostSlots = 1024;

struct TableHeader {
  // These two, and the lock on the first byte, stay as they are in every version.
  std::atomic<std::uint64_t> magic;
  std::uint32_t version;

  std::atomic<std::uint32_t> slots_used;  // the most there have been
  std::atomic<std::uint64_t> owner_count;
  std::atomic<std::uint32_t> departures;
};

struct TableSlot {
  std::atomic<std::uint64_t> owner;  // 0 while vacant, and never the same twice
  std::atomic<Instant> seen_at;
  std::atomic<std::uint64_t> pid_namespace;
  std::atomic<pid_t> pid;

  // One that is stopped cannot be asked for anything.
  bool is_responsive(Instant now) const { return now - seen_at.load() < 1500ms; }
  // Whether `pid` means here what it means there.
  bool is_visible() const;
};

struct ProcessTableError : std::runtime_error {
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
class ProcessTableFile {
 public:
  ProcessTableFile(const ProcessTableFile&) = delete;
  ProcessTableFile& operator=(const ProcessTableFile&) = delete;

  const std::string& path() const { return path_; }
  // With no path it is only memory, in which this process is alone. A fork is alone in a copy.
  bool is_private() const { return path_.empty(); }

  // Vacates the slots of the dead. Unless `thorough`, only those that have been silent are tried.
  void sweep(bool thorough);
  // Removes the file if no other process has it open. Our slot stays ours.
  void remove_if_last();
  static void remove_if_abandoned(const char* path);

 protected:
  struct Layout {
    std::uint32_t version;
    std::size_t header_size, slot_size;
  };

  ProcessTableFile(std::string path, Layout, Opening);
  ~ProcessTableFile() = default;

  // Null if all are taken.
  TableSlot* claim_slot();
  void release_slot(TableSlot*);
  void forget_slot() { slot_lock_ = nullptr; }
  TableSlot& slot_at(std::size_t index) const;

  char* memory_ = nullptr;

 private:
  bool try_to_open(Opening);
  TableSlot* occupy_slot(std::uint32_t index);
  void format(int fd);
  bool is_our_file(int fd) const { return FileIdentity(fd) == identity_; }
  int open_again() const;
  void sweep_slots(bool thorough);
  std::size_t size() const { return layout_.header_size + kMostSlots * layout_.slot_size; }
  TableHeader& head() const { return *reinterpret_cast<TableHeader*>(memory_); }

  const std::string path_;
  const Layout layout_;
  int fd_ = -1;  // among oversub's own descriptors
  OwnLink link_;
  FileIdentity identity_;
  void* presence_lock_ = nullptr;  // Forks share it.
  void* slot_lock_ = nullptr;
};

// `Header` extends TableHeader and has a `kVersion`; `Member` extends TableSlot. All zeroes is
// how each begins.
template <class Header, class Member>
class ProcessTable : public ProcessTableFile {
 public:
  ProcessTable(std::string path, Opening opening)
      : ProcessTableFile(std::move(path), {Header::kVersion, sizeof(Header), sizeof(Member)},
                         opening) {
    static_assert(sizeof(Header) % alignof(Member) == 0);
  }

  Header& header() const { return *reinterpret_cast<Header*>(memory_); }
  // Without a slot this is a stand-in, which no other process sees.
  Member& own() const { return *own_; }
  bool has_slot() const { return own_ != &stand_in_; }

  // `prepare` fills in what must be there before `own` returns it.
  template <class Prepare>
  bool take_slot(Prepare prepare) {
    if (has_slot()) return true;
    auto* slot = static_cast<Member*>(claim_slot());
    if (!slot) return false;
    prepare(*slot);
    own_ = slot;
    return true;
  }

  void leave() {
    if (has_slot()) release_slot(own_.exchange(&stand_in_));
    remove_if_last();
  }

  // The slot stays the parent's.
  void after_fork() {
    if (is_private()) own().owner = 0;
    own_ = &stand_in_;
    forget_slot();
  }

  // Vacant ones too.
  std::span<Member> slots() const {
    return {static_cast<Member*>(&slot_at(0)), std::min(header().slots_used.load(), kMostSlots)};
  }

  template <class Visit>
  void for_each_other(Visit visit) const {
    for (Member& slot : slots()) {
      if (slot.owner != 0 && &slot != own_) visit(slot);
    }
  }

 private:
  Member stand_in_{};
  std::atomic<Member*> own_{&stand_in_};
};

}  // namespace oversub
