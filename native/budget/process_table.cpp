#include "budget/process_table.h"

#include <fcntl.h>
#include <linux/futex.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <cstring>
#include <mutex>
#include <thread>
#include <utility>

#include "base/fork_handlers.h"
#include "base/own_threads.h"
#include "base/soft_limit.h"

namespace oversub {
namespace {

constexpr std::uint64_t kTableMagic = 0x0a6275737265766f;  // "oversub\n"
// Every process that has the file open shares this byte, so whoever can have it alone is alone.
constexpr off_t kPresenceByte = 0;
constexpr off_t kFirstSlotByte = 1;
constexpr auto kLongestOpening = 10s;
constexpr auto kSuspiciousSilence = 150ms;

// A fork would keep a slot's lock alive if it caught its descriptor open.
constinit std::mutex g_no_forks;

struct flock one_byte(off_t byte, short type) {
  return {.l_type = type, .l_whence = SEEK_SET, .l_start = byte, .l_len = 1};
}

bool try_lock(int fd, off_t byte, short type) {
  struct flock lock = one_byte(byte, type);
  return fcntl(fd, F_OFD_SETLK, &lock) == 0;
}

bool is_unlocked(int fd, off_t byte) {
  struct flock lock = one_byte(byte, F_WRLCK);
  return fcntl(fd, F_OFD_GETLK, &lock) == 0 && lock.l_type == F_UNLCK;
}

// Keeps the locks of `fd` after it is closed.
void* hold_locks(int fd) {
  void* mapping = mmap(nullptr, 1, PROT_NONE, MAP_PRIVATE, fd, 0);
  return mapping == MAP_FAILED ? nullptr : mapping;
}

// A file with no name is reached through its descriptor's link.
bool is_descriptor_link(const std::string& path) { return path.starts_with("/proc/"); }

int opening_flags(const std::string& path) {
  return O_RDWR | O_CLOEXEC | (is_descriptor_link(path) ? 0 : O_NOFOLLOW);
}

bool is_only_ours(const struct stat& file) {
  return file.st_uid == geteuid() && (file.st_mode & 077) == 0;
}

bool is_still_at(int fd, const char* path) { return FileIdentity(fd) == FileIdentity(path); }

std::uint64_t own_pid_namespace() {
  struct stat link;
  return stat("/proc/self/ns/pid", &link) == 0 ? link.st_ino : 0;
}

constinit std::atomic<std::uint64_t> g_pid_namespace{0};

[[noreturn]] void fail_for_errno(const char* doing) {
  throw ProcessTableError(std::string("cannot be ") + doing + " (" + std::strerror(errno) + ")");
}

}  // namespace

std::string private_folder_of(const std::string& path) {
  if (is_descriptor_link(path)) return "";
  const std::string folder = path.substr(0, path.rfind('/'));
  struct stat found;
  const bool exists = lstat(folder.c_str(), &found) == 0 && S_ISDIR(found.st_mode);
  return exists && is_only_ours(found) ? folder : "";
}

bool TableSlot::is_visible() const { return pid_namespace == g_pid_namespace; }

ProcessTableFile::ProcessTableFile(std::string path, Layout layout, Opening opening)
    : path_(std::move(path)), layout_(layout) {
  const auto allow_forks = [] { g_no_forks.unlock(); };
  static std::once_flag registered;
  std::call_once(registered, on_fork, ForkStage::kProcessTables,
                 ForkHandlers{[] { g_no_forks.lock(); }, allow_forks, allow_forks});
  g_pid_namespace = own_pid_namespace();
  if (is_private()) {
    void* memory =
        mmap(nullptr, size(), PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (memory == MAP_FAILED) fail_for_errno("mapped");
    memory_ = static_cast<char*>(memory);
    return;
  }
  for (const Instant start = Clock::now();;) {
    bool is_open;
    with_own_files([&] { is_open = try_to_open(opening); });
    if (is_open) return;
    if (since(start) > kLongestOpening)
      throw ProcessTableError("is locked by a process that is stopped");
    std::this_thread::sleep_for(200us);
  }
}

// False if another process is making or removing the file just now.
bool ProcessTableFile::try_to_open(Opening opening) {
  const bool afresh = opening == Opening::kAfresh;
  // The folder may have been removed since it was chosen, and its name taken by someone else.
  if (!is_descriptor_link(path_) && private_folder_of(path_).empty()) {
    throw ProcessTableError("is not in a folder that only this user can enter");
  }
  const int fd = open(path_.c_str(), opening_flags(path_) | (afresh ? O_CREAT : 0), 0600);
  const Descriptor opened(fd);
  struct stat file;
  if (fd < 0 || fstat(fd, &file) != 0) fail_for_errno("opened");
  if (!S_ISREG(file.st_mode) || !is_only_ours(file)) {
    throw ProcessTableError("is not a file that only this user can read");
  }
  identity_ = FileIdentity(fd);

  if (afresh && try_lock(fd, kPresenceByte, F_WRLCK)) {
    if (!is_still_at(fd, path_.c_str())) return false;
    if (lseek(fd, 0, SEEK_END) != 0) {
      if (unlink(path_.c_str()) != 0) fail_for_errno("replaced");
      return false;
    }
    format(fd);
  }
  if (!try_lock(fd, kPresenceByte, F_RDLCK)) {
    const int error = errno;
    if (error == EAGAIN || error == EACCES) return false;
    // Without locks, nobody could tell later that it is abandoned.
    if (afresh && file.st_size == 0) unlink(path_.c_str());
    errno = error;
    fail_for_errno("locked");
  }
  if (!is_still_at(fd, path_.c_str())) return false;

  std::uint64_t stamp[2] = {};
  if (pread(fd, stamp, sizeof stamp, 0) < 0) fail_for_errno("read");
  if (stamp[0] == 0 && afresh) return false;
  if (stamp[0] != kTableMagic) throw ProcessTableError("is not one of oversub's");
  if (const auto version = static_cast<std::uint32_t>(stamp[1]); version != layout_.version) {
    throw ProcessTableError("is in use by another release of oversub (its format is version " +
                            std::to_string(version) + ", and this one's is " +
                            std::to_string(layout_.version) + ")");
  }
  if (lseek(fd, 0, SEEK_END) != static_cast<off_t>(size())) throw ProcessTableError("is damaged");

  // The memory stays mapped for good, so its descriptor must hold no lock.
  const Descriptor plain(open(OwnLink(fd).c_str(), O_RDWR | O_CLOEXEC));
  void* memory = mmap(nullptr, size(), PROT_READ | PROT_WRITE, MAP_SHARED, plain.get(), 0);
  if (memory == MAP_FAILED || !(presence_lock_ = hold_locks(fd))) fail_for_errno("mapped");
  memory_ = static_cast<char*>(memory);
  fd_ = renumbered_high(fcntl(plain.get(), F_DUPFD_CLOEXEC, 0));
  link_ = OwnLink(fd_);
  return true;
}

// The space is taken now, so that a full filesystem is an error here and not a SIGBUS later.
void ProcessTableFile::format(int fd) {
  const std::uint64_t stamp[2] = {kTableMagic, layout_.version};
  int error = soft_limit(RLIMIT_FSIZE) < size() ? EFBIG : EINTR;
  while (error == EINTR) error = posix_fallocate(fd, 0, size());
  if (error == 0 && pwrite(fd, stamp, sizeof stamp, 0) != sizeof stamp) error = errno;
  if (error == 0) return;
  unlink(path_.c_str());
  errno = error;
  fail_for_errno("created");
}

// Someone may have removed the file. A forked child goes by its parent's descriptor.
int ProcessTableFile::open_again() const {
  int fd = FileIdentity(link_.c_str()) == identity_ ? open(link_.c_str(), O_RDWR | O_CLOEXEC) : -1;
  if (fd < 0) fd = open(path_.c_str(), opening_flags(path_));
  if (fd < 0 || is_our_file(fd)) return fd;
  close(fd);
  return -1;
}

TableSlot& ProcessTableFile::slot_at(std::size_t index) const {
  return *reinterpret_cast<TableSlot*>(memory_ + layout_.header_size + index * layout_.slot_size);
}

TableSlot* ProcessTableFile::occupy_slot(std::uint32_t index) {
  TableSlot& slot = slot_at(index);
  if (slot.owner.exchange(0) != 0) ++head().departures;
  std::memset(reinterpret_cast<char*>(&slot) + sizeof slot.owner, 0,
              layout_.slot_size - sizeof slot.owner);
  slot.pid = getpid();
  slot.pid_namespace = g_pid_namespace = own_pid_namespace();
  slot.seen_at = Clock::now();
  slot.owner = ++head().owner_count;
  for (std::uint32_t used = head().slots_used; used <= index;) {
    head().slots_used.compare_exchange_weak(used, index + 1);
  }
  return &slot;
}

TableSlot* ProcessTableFile::claim_slot() {
  if (is_private()) return occupy_slot(0);
  const std::lock_guard no_forks(g_no_forks);
  TableSlot* slot = nullptr;
  with_own_files([&] {
    const Descriptor opened(open_again());
    const int fd = opened.get();
    std::uint32_t index = 0;
    while (fd >= 0 && index < kMostSlots && !try_lock(fd, kFirstSlotByte + index, F_WRLCK)) ++index;
    if (fd < 0 || index == kMostSlots || !(slot_lock_ = hold_locks(fd))) return;
    madvise(slot_lock_, 1, MADV_DONTFORK);
    slot = occupy_slot(index);
    if (is_our_file(fd_)) return;
    fd_ = renumbered_high(open_again());
    link_ = OwnLink(fd_);
  });
  return slot;
}

void ProcessTableFile::release_slot(TableSlot* slot) {
  slot->owner = 0;
  ++head().departures;
  if (slot_lock_) munmap(std::exchange(slot_lock_, nullptr), 1);
}

void ProcessTableFile::sweep(bool thorough) {
  if (!is_private()) with_own_files([&] { sweep_slots(thorough); });
}

void ProcessTableFile::sweep_slots(bool thorough) {
  const Instant now = Clock::now();
  int fd = -1;
  for (std::uint32_t index = 0; index < std::min(head().slots_used.load(), kMostSlots); ++index) {
    TableSlot& slot = slot_at(index);
    std::uint64_t owner = slot.owner;
    if (owner == 0 || (!thorough && now - slot.seen_at.load() < kSuspiciousSilence)) continue;
    if (fd < 0 && (fd = is_our_file(fd_) ? fd_ : open_again()) < 0) return;
    if (is_unlocked(fd, kFirstSlotByte + index) && slot.owner.compare_exchange_strong(owner, 0)) {
      ++head().departures;
    }
  }
  if (fd >= 0 && fd != fd_) close(fd);
}

void ProcessTableFile::remove_if_last() {
  if (!presence_lock_) return;
  munmap(std::exchange(presence_lock_, nullptr), 1);
  remove_if_abandoned(path_.c_str());
}

void ProcessTableFile::remove_if_abandoned(const char* path) {
  const std::lock_guard no_forks(g_no_forks);
  const Descriptor opened(open(path, O_RDWR | O_CLOEXEC | O_NOFOLLOW));
  const int fd = opened.get();
  if (fd >= 0 && try_lock(fd, kPresenceByte, F_WRLCK) && is_still_at(fd, path)) unlink(path);
}

}  // namespace oversub
