#include "observe/status/page.h"

#include <dirent.h>
#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <atomic>
#include <cstdint>
#include <cstring>
#include <utility>

#include "base/clock.h"
#include "base/soft_limit.h"
#include "budget/process_table.h"

namespace oversub::status {
namespace {

constexpr std::string_view kPrefix = "status-";
constexpr std::uint32_t kVersion = 1;

bool lock_file(int fd) {
  struct flock whole{.l_type = F_WRLCK, .l_whence = SEEK_SET};
  return fcntl(fd, F_SETLK, &whole) == 0;
}

bool is_unlocked(int fd) {
  struct flock whole{.l_type = F_WRLCK, .l_whence = SEEK_SET};
  return fcntl(fd, F_GETLK, &whole) == 0 && whole.l_type == F_UNLCK;
}

}  // namespace

// The report in force is `reports[sequence % 2]`, and ends at a zero byte.
struct Page::Layout {
  char magic[8];
  std::uint32_t version;
  std::atomic<std::uint32_t> sequence;
  char reports[2][kLongestReport];
};

// Containers that share the folder may have processes of the same number.
Page::Page(std::string folder)
    : folder_(std::move(folder)),
      name_(std::string(kPrefix) + std::to_string(getpid()) + "-" +
            std::to_string(Clock::now().time_since_epoch().count())),
      path_(folder_ + "/" + name_) {}

void Page::ensure() {
  if (layout_ && access(path_.c_str(), F_OK) == 0) return;
  release();
  // Anyone could have made the folder again after a clean-up.
  if (private_folder_of(path_).empty()) return;
  // Passing `ulimit -f` would end the program with SIGXFSZ.
  if (soft_limit(RLIMIT_FSIZE) < sizeof(Layout)) return;
  const int fd = open(path_.c_str(), O_RDWR | O_CREAT | O_EXCL | O_CLOEXEC, 0600);
  // Space is reserved, or a full filesystem would answer a write with SIGBUS.
  const bool ready = fd >= 0 && lock_file(fd) && posix_fallocate(fd, 0, sizeof(Layout)) == 0;
  void* mapping =
      ready ? mmap(nullptr, sizeof(Layout), PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0) : MAP_FAILED;
  if (mapping == MAP_FAILED) {
    if (fd >= 0) close(fd);
    return remove();
  }
  madvise(mapping, sizeof(Layout), MADV_DONTFORK);
  fd_ = fd;
  identity_ = FileIdentity(fd);
  layout_ = static_cast<Layout*>(mapping);
  layout_->version = kVersion;
  std::memcpy(layout_->magic, "oversubS", sizeof layout_->magic);
}

void Page::release() {
  if (!layout_) return;
  // The program may have closed every descriptor, and have this number for a file of its own.
  if (FileIdentity(fd_) == identity_) close(fd_);
  munmap(std::exchange(layout_, nullptr), sizeof(Layout));
}

void Page::publish(std::string_view report) {
  if (!layout_) return;
  char* next = layout_->reports[(layout_->sequence + 1) % 2];
  next[report.copy(next, kLongestReport - 1)] = '\0';
  ++layout_->sequence;
}

void Page::sweep() const {
  DIR* folder = opendir(folder_.c_str());
  if (!folder) return;
  while (const dirent* entry = readdir(folder)) {
    // To close any descriptor of our own page would release our lock.
    if (!std::string_view(entry->d_name).starts_with(kPrefix) || entry->d_name == name_) continue;
    const int fd =
        openat(dirfd(folder), entry->d_name, O_RDONLY | O_CLOEXEC | O_NOFOLLOW | O_NONBLOCK);
    if (fd < 0) continue;
    if (is_unlocked(fd)) unlinkat(dirfd(folder), entry->d_name, 0);
    close(fd);
  }
  closedir(folder);
}

void Page::remove() const { unlink(path_.c_str()); }

}  // namespace oversub::status
