#include "budget/process_table.h"

#include <fcntl.h>
#include <linux/futex.h>
#include <pthread.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <cerrno>
#include <climits>
#include <cstdio>
#include <cstring>
#include <mutex>
#include <thread>
#include <utility>

#include "base/own_threads.h"

namespace oversub {
namespace {

constexpr std::uint64_t kRosterMagic = 0x0a6275737265766f;  // "oversub\n"
// Every process that has the file open shares this byte, so whoever can have it alone is alone.
constexpr off_t kPresenceByte = 0;
constexpr off_t kFirstSeatByte = 1;
constexpr auto kLongestOpening = 10s;
constexpr auto kSuspiciousSilence = 150ms;

// A fork would keep a seat's lock alive if it caught its descriptor open.
constinit std::mutex g_no_forks;

class OpenFile {
 public:
  explicit OpenFile(int fd) : fd_(fd) {}
  ~OpenFile() {
    if (fd_ >= 0) close(fd_);
  }
  OpenFile(const OpenFile&) = delete;
  OpenFile& operator=(const OpenFile&) = delete;
  operator int() const { return fd_; }

 private:
  int fd_;
};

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

bool is_still_at(int fd, const char* path) {
  struct stat opened, named;
  return fstat(fd, &opened) == 0 && stat(path, &named) == 0 && opened.st_dev == named.st_dev &&
         opened.st_ino == named.st_ino;
}

std::uint64_t own_pid_namespace() {
  struct stat link;
  return stat("/proc/self/ns/pid", &link) == 0 ? link.st_ino : 0;
}

constinit std::atomic<std::uint64_t> g_pid_namespace{0};

[[noreturn]] void fail_for_errno(const char* doing) {
  throw RosterError(std::string("cannot be ") + doing + " (" + std::strerror(errno) + ")");
}

}  // namespace

std::string private_folder_of(const std::string& path) {
  if (is_descriptor_link(path)) return "";
  const std::string folder = path.substr(0, path.rfind('/'));
  struct stat found;
  const bool exists = lstat(folder.c_str(), &found) == 0 && S_ISDIR(found.st_mode);
  return exists && is_only_ours(found) ? folder : "";
}

bool RosterSeat::is_visible() const { return pid_namespace == g_pid_namespace; }

RosterFile::RosterFile(std::string path, Layout layout, Opening opening)
    : path_(std::move(path)), layout_(layout) {
  [[maybe_unused]] static const int registered = pthread_atfork(
      [] { g_no_forks.lock(); }, [] { g_no_forks.unlock(); }, [] { g_no_forks.unlock(); });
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
    if (since(start) > kLongestOpening) throw RosterError("is locked by a process that is stopped");
    std::this_thread::sleep_for(200us);
  }
}

// False if another process is making or removing the file just now.
bool RosterFile::try_to_open(Opening opening) {
  const bool afresh = opening == Opening::kAfresh;
  // The folder may have been removed since it was chosen, and its name taken by someone else.
  if (!is_descriptor_link(path_) && private_folder_of(path_).empty()) {
    throw RosterError("is not in a folder that only this user can enter");
  }
  const OpenFile fd(open(path_.c_str(), opening_flags(path_) | (afresh ? O_CREAT : 0), 0600));
  struct stat file;
  if (fd < 0 || fstat(fd, &file) != 0) fail_for_errno("opened");
  if (!S_ISREG(file.st_mode) || !is_only_ours(file)) {
    throw RosterError("is not a file that only this user can read");
  }
  device_ = file.st_dev;
  inode_ = file.st_ino;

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
  if (stamp[0] != kRosterMagic) throw RosterError("is not one of oversub's");
  if (const auto version = static_cast<std::uint32_t>(stamp[1]); version != layout_.version) {
    throw RosterError("is in use by another release of oversub (its format is version " +
                      std::to_string(version) + ", and this one's is " +
                      std::to_string(layout_.version) + ")");
  }
  if (lseek(fd, 0, SEEK_END) != static_cast<off_t>(size())) throw RosterError("is damaged");

  // The memory stays mapped for good, so its descriptor must hold no lock.
  const OpenFile plain(open(OwnLink(fd).c_str(), O_RDWR | O_CLOEXEC));
  void* memory = mmap(nullptr, size(), PROT_READ | PROT_WRITE, MAP_SHARED, plain, 0);
  if (memory == MAP_FAILED || !(presence_lock_ = hold_locks(fd))) fail_for_errno("mapped");
  memory_ = static_cast<char*>(memory);
  fd_ = renumbered_high(fcntl(plain, F_DUPFD_CLOEXEC, 0));
  link_ = OwnLink(fd_);
  return true;
}

// The space is taken now, so that a full filesystem is an error here and not a SIGBUS later.
void RosterFile::format(int fd) {
  const std::uint64_t stamp[2] = {kRosterMagic, layout_.version};
  rlimit largest{};
  getrlimit(RLIMIT_FSIZE, &largest);
  int error = largest.rlim_cur < size() ? EFBIG : EINTR;
  while (error == EINTR) error = posix_fallocate(fd, 0, size());
  if (error == 0 && pwrite(fd, stamp, sizeof stamp, 0) != sizeof stamp) error = errno;
  if (error == 0) return;
  unlink(path_.c_str());
  errno = error;
  fail_for_errno("created");
}

bool RosterFile::is_our_file(int fd) const {
  struct stat file;
  return fstat(fd, &file) == 0 && file.st_dev == device_ && file.st_ino == inode_;
}

// Someone may have removed the file. A forked child goes by its parent's descriptor.
int RosterFile::open_again() const {
  struct stat file;
  const bool leads_to_it =
      stat(link_.c_str(), &file) == 0 && file.st_dev == device_ && file.st_ino == inode_;
  int fd = leads_to_it ? open(link_.c_str(), O_RDWR | O_CLOEXEC) : -1;
  if (fd < 0) fd = open(path_.c_str(), opening_flags(path_));
  if (fd < 0 || is_our_file(fd)) return fd;
  close(fd);
  return -1;
}

RosterSeat& RosterFile::seat_at(std::size_t index) const {
  return *reinterpret_cast<RosterSeat*>(memory_ + layout_.header_size + index * layout_.seat_size);
}

RosterSeat* RosterFile::occupy_seat(std::uint32_t index) {
  RosterSeat& seat = seat_at(index);
  if (seat.tenant.exchange(0) != 0) ++head().departures;
  std::memset(reinterpret_cast<char*>(&seat) + sizeof seat.tenant, 0,
              layout_.seat_size - sizeof seat.tenant);
  seat.pid = getpid();
  seat.pid_namespace = g_pid_namespace = own_pid_namespace();
  seat.seen_at = Clock::now();
  seat.tenant = ++head().tenants;
  for (std::uint32_t used = head().seats_used; used <= index;) {
    head().seats_used.compare_exchange_weak(used, index + 1);
  }
  return &seat;
}

RosterSeat* RosterFile::claim_seat() {
  if (is_private()) return occupy_seat(0);
  const std::lock_guard no_forks(g_no_forks);
  RosterSeat* seat = nullptr;
  with_own_files([&] {
    const OpenFile fd(open_again());
    std::uint32_t index = 0;
    while (fd >= 0 && index < kMostSeats && !try_lock(fd, kFirstSeatByte + index, F_WRLCK)) ++index;
    if (fd < 0 || index == kMostSeats || !(seat_lock_ = hold_locks(fd))) return;
    madvise(seat_lock_, 1, MADV_DONTFORK);
    seat = occupy_seat(index);
    if (is_our_file(fd_)) return;
    fd_ = renumbered_high(open_again());
    link_ = OwnLink(fd_);
  });
  return seat;
}

void RosterFile::release_seat(RosterSeat* seat) {
  seat->tenant = 0;
  ++head().departures;
  if (seat_lock_) munmap(std::exchange(seat_lock_, nullptr), 1);
}

void RosterFile::sweep(bool thorough) {
  if (!is_private()) with_own_files([&] { sweep_seats(thorough); });
}

void RosterFile::sweep_seats(bool thorough) {
  const Instant now = Clock::now();
  int fd = -1;
  for (std::uint32_t index = 0; index < std::min(head().seats_used.load(), kMostSeats); ++index) {
    RosterSeat& seat = seat_at(index);
    std::uint64_t tenant = seat.tenant;
    if (tenant == 0 || (!thorough && now - seat.seen_at.load() < kSuspiciousSilence)) continue;
    if (fd < 0 && (fd = is_our_file(fd_) ? fd_ : open_again()) < 0) return;
    if (is_unlocked(fd, kFirstSeatByte + index) && seat.tenant.compare_exchange_strong(tenant, 0)) {
      ++head().departures;
    }
  }
  if (fd >= 0 && fd != fd_) close(fd);
}

void RosterFile::remove_if_last() {
  if (!presence_lock_) return;
  munmap(std::exchange(presence_lock_, nullptr), 1);
  remove_if_abandoned(path_.c_str());
}

void RosterFile::remove_if_abandoned(const char* path) {
  const std::lock_guard no_forks(g_no_forks);
  const OpenFile fd(open(path, O_RDWR | O_CLOEXEC | O_NOFOLLOW));
  if (fd >= 0 && try_lock(fd, kPresenceByte, F_WRLCK) && is_still_at(fd, path)) unlink(path);
}

}  // namespace oversub
