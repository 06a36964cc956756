#include "host/arrays/array_file.h"

#include <fcntl.h>
#include <linux/fs.h>
#include <linux/magic.h>
#include <sys/file.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/vfs.h>
#include <unistd.h>

#include <cerrno>
#include <cstring>

#include "base/message.h"
#include "base/own_threads.h"
#include "base/soft_limit.h"
#include "host/arrays/pages.h"
#include "host/watchdog/ending.h"

namespace oversub::host {
namespace {

// Newer than the headers that we may be built with: Linux 6.5 and 5.14.
constexpr long kCachestat = 451;
constexpr int kPopulateRead = 22;

constinit std::atomic<int> g_open_files{0};

// A short-lived mapping, for what Linux offers by address only.
class View {
 public:
  View(int fd, Span span, int protection)
      : size_(span.size), start_(mmap(nullptr, size_, protection, MAP_SHARED, fd, span.offset)) {}
  ~View() {
    if (*this) munmap(start_, size_);
  }
  explicit operator bool() const { return start_ != MAP_FAILED; }
  char* start() const { return static_cast<char*>(start_); }

 private:
  Bytes size_;
  void* start_;
};

struct flock lock_on(Span span, short type) {
  return {.l_type = type,
          .l_whence = SEEK_SET,
          .l_start = static_cast<off_t>(span.offset),
          .l_len = static_cast<off_t>(span.size)};
}

void require_written(int result) {
  if (result == 0 || errno == EBADF || errno == EINTR || errno == ENOMEM) return;
  end_with_data_lost(Message("writing the spill file failed (%s)", std::strerror(errno)).c_str());
}

}  // namespace

std::shared_ptr<ArrayFile> ArrayFile::create(const std::string& folder) {
  int fd;
  with_own_files([&] { fd = open_unnamed_file(folder.c_str()); });
  if (fd < 0) return nullptr;
  auto file = std::make_shared<ArrayFile>(fd);
  return file->as_mapped_.inode != 0 ? file : nullptr;
}

int ArrayFile::open_count() { return g_open_files; }

// Tried on a hole, since /sys does not lead from every filesystem to its disk.
Bytes ArrayFile::cluster_size(const std::string& folder) {
  const Descriptor file(open_unnamed_file(folder.c_str()));
  if (soft_limit(RLIMIT_FSIZE) < 2 * kHugePage || ftruncate(file.get(), 2 * kHugePage) != 0) {
    return kHugePage;
  }
  const View view(file.get(), {0, 2 * kHugePage}, PROT_READ);
  if (!view) return kHugePage;
  [[maybe_unused]] const char first = *static_cast<volatile char*>(view.start() + kHugePage);
  return std::max(resident_bytes(view.start(), 2 * kHugePage), kPageSize);
}

ArrayFile::ArrayFile(int fd) : fd_(fd) {
  ++g_open_files;
  std::optional<View> view;
  with_own_files([&] {
    identity_ = FileIdentity(fd);
    struct statfs disk{};
    fstatfs(fd, &disk);
    owns_its_cache_ = disk.f_type == EXT4_SUPER_MAGIC || disk.f_type == XFS_SUPER_MAGIC ||
                      disk.f_type == BTRFS_SUPER_MAGIC || disk.f_type == F2FS_SUPER_MAGIC;
    // Otherwise Btrfs needs new space for each rewrite, whatever was reserved.
    if (int flags = FS_NOCOW_FL; disk.f_type == BTRFS_SUPER_MAGIC)
      ioctl(fd, FS_IOC_SETFLAGS, &flags);
    view.emplace(fd, Span{0, 1}, PROT_NONE);
  });
  if (*view) as_mapped_ = file_mapped_at(view->start());
}

ArrayFile::~ArrayFile() {
  const int error = errno;
  --g_open_files;
  if (lease_mapping_) munmap(lease_mapping_, 1);
  // A forked child has none of its parent's descriptors.
  if (process_ == getpid()) {
    with_own_files([&] {
      if (fd() >= 0) close(fd_);
    });
  }
  errno = error;
}

int ArrayFile::fd() const { return FileIdentity(fd_) == identity_ ? fd_ : -1; }

std::optional<Bytes> ArrayFile::append(Bytes size) {
  if (!unwanted_.empty()) has_other_readers();
  // The gap keeps one extent's read-ahead out of the next.
  const Bytes offset = size_ ? round_up(size_, kHugePage) + kHugePage : 0;
  if (offset + size > soft_limit(RLIMIT_FSIZE)) {
    errno = EFBIG;
    return std::nullopt;
  }
  bool taken;
  with_own_files([&] { taken = take_blocks({offset, size}); });
  if (!taken) return std::nullopt;
  size_ = offset + size;
  return offset;
}

bool ArrayFile::take_blocks(Span span) const {
  int result;
  while ((result = fallocate(fd(), 0, span.offset, span.size)) != 0 && errno == EINTR) {
  }
  if (result != 0 && errno == EOPNOTSUPP) result = ftruncate(fd(), span.offset + span.size);
  if (result == 0) return start_counting(span), true;
  const int error = errno;
  discard(span);
  errno = error;
  return false;
}

void ArrayFile::discard(Span span) const {
  with_own_files([&] {
    fallocate(fd(), FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, span.offset,
              round_up(span.size, kHugePage) + kHugePage);
  });
}

Bytes ArrayFile::blocks() const {
  struct stat file{};
  with_own_files([&] { fstat(fd(), &file); });
  return Bytes{512} * file.st_blocks;
}

Bytes ArrayFile::free_on_disk() const {
  struct statfs disk{};
  with_own_files([&] { fstatfs(fd(), &disk); });
  return Bytes{disk.f_bavail} * disk.f_frsize;
}

void ArrayFile::give_to(uid_t user) const {
  if (!inherited_) with_own_files([&] { std::ignore = fchown(fd(), user, -1); });
}

bool ArrayFile::map(char* address, Span span, int sharing, int protection) const {
  void* mapped;
  with_own_files([&] {
    const int flags = sharing | MAP_FIXED | MAP_NORESERVE;
    mapped = mmap(address, span.size, protection, flags, fd(), span.offset);
  });
  if (mapped == MAP_FAILED) return false;
  if (sharing == MAP_SHARED) madvise(address, span.size, MADV_DONTFORK);
  // Makes the kernel read and cache in huge pages, which is several times as fast.
  if (span.size >= kHugePage) madvise(address, span.size, MADV_HUGEPAGE);
  return true;
}

// These locks belong to the table of descriptors, so a fork does not inherit them.
void ArrayFile::lock(Span span, short type) const {
  const struct flock range = lock_on(span, type);
  with_own_files([&] { fcntl(fd(), F_SETLK, &range); });
}

void ArrayFile::start_counting(Span span) const { lock(span, F_RDLCK); }

void ArrayFile::stop_counting(Span span) const { lock(span, F_UNLCK); }

std::optional<pid_t> ArrayFile::other_that_counts(Span span) const {
  struct flock range = lock_on(span, F_WRLCK);
  with_own_files([&] {
    if (fcntl(fd(), F_GETLK, &range) != 0) range.l_type = F_UNLCK;
  });
  return range.l_type == F_UNLCK ? std::nullopt : std::optional(range.l_pid);
}

bool ArrayFile::write(const char* bytes, Span span) const {
  for (Bytes done = 0; done < span.size;) {
    const ssize_t count = pwrite(fd(), bytes + done, span.size - done, span.offset + done);
    if (count > 0) {
      done += count;
    } else if (count == 0 || errno != EINTR) {
      if (count == 0) errno = EIO;
      return false;
    }
  }
  return true;
}

std::optional<ArrayFile::CacheCounts> ArrayFile::count_pages(Span span) const {
  CacheCounts pages;
  if (!owns_its_cache_ || syscall(kCachestat, fd(), &span, &pages, 0) != 0) return std::nullopt;
  return pages;
}

std::optional<Bytes> ArrayFile::cached(Span span) const {
  const auto pages = count_pages(span);
  return pages ? std::optional(pages->cached * kPageSize) : std::nullopt;
}

std::optional<Bytes> ArrayFile::dirty(Span span) const {
  const auto pages = count_pages(span);
  return pages ? std::optional(pages->dirty * kPageSize) : std::nullopt;
}

void ArrayFile::start_reading(Span span) const {
  // POSIX_FADV_WILLNEED would read small pages. A fault reads two huge ones and waits for the
  // first.
  const View view(fd(), span, PROT_READ);
  if (view && madvise(view.start(), span.size, MADV_HUGEPAGE) == 0) {
    Bytes at = 0;
    while (at < span.size && madvise(view.start() + at, 1, kPopulateRead) == 0) at += 2 * kHugePage;
    if (at > 0) return;
  }
  posix_fadvise(fd(), span.offset, span.size, POSIX_FADV_WILLNEED);
}

void ArrayFile::start_writing(Span span) const {
  if (owns_its_cache_) {
    require_written(sync_file_range(fd(), span.offset, span.size, SYNC_FILE_RANGE_WRITE));
  } else {
    drop(span);  // starts to write what is dirty, and leaves what is mapped
  }
}

void ArrayFile::finish_writing(Span span) const {
  if (owns_its_cache_) {
    require_written(sync_file_range(
        fd(), span.offset, span.size,
        SYNC_FILE_RANGE_WAIT_BEFORE | SYNC_FILE_RANGE_WRITE | SYNC_FILE_RANGE_WAIT_AFTER));
  } else if (const View view(fd(), span, PROT_READ); view && !inherited_) {
    require_written(msync(view.start(), span.size, MS_SYNC));
  } else {
    require_written(fdatasync(fd()));
  }
}

void ArrayFile::check_writes() const {
  // An error is reported for the whole file, so wait on a range where there is nothing to wait for.
  if (owns_its_cache_) {
    require_written(sync_file_range(fd(), Bytes{1} << 60, 1, SYNC_FILE_RANGE_WAIT_BEFORE));
  }
}

void ArrayFile::drop(Span span) const {
  posix_fadvise(fd(), span.offset, span.size, POSIX_FADV_DONTNEED);
}

// A fork copies the program's table, so that is where the lease is opened.
void ArrayFile::prepare_lease() {
  bool is_open;
  with_own_files([&] { is_open = fd() >= 0; });
  lease_ = is_open ? renumbered_high(open(OwnLink(fd_).c_str(), O_RDONLY | O_CLOEXEC)) : -1;
  if (lease_ < 0 || flock(lease_, LOCK_SH | LOCK_NB) != 0) lent_for_good_ = true;
}

int ArrayFile::keep_lease_in_child() {
  inherited_ = true;
  process_ = getpid();
  // A mapping keeps the lock even if the descriptor is closed, and ends with exec or exit.
  if (void* mapping;
      !lease_mapping_ && lease_ >= 0 &&
      (mapping = mmap(nullptr, 1, PROT_NONE, MAP_PRIVATE, lease_, 0)) != MAP_FAILED) {
    lease_mapping_ = mapping;
  }
  return fd_ = std::exchange(lease_, -1);
}

void ArrayFile::drop_lease_in_parent() {
  if (lease_ >= 0) close(std::exchange(lease_, -1));
}

bool ArrayFile::has_other_readers() {
  if (inherited_ || lent_for_good_) return true;
  bool is_alone;
  with_own_files([&] { is_alone = flock(fd(), LOCK_EX | LOCK_NB) == 0 && !flock(fd_, LOCK_UN); });
  if (!is_alone) return true;
  for (const Span span : unwanted_) discard(span);
  unwanted_.clear();
  return false;
}

void ArrayFile::discard_when_unshared(Span span) {
  if (!inherited_) unwanted_.push_back(span);
}

}  // namespace oversub::host
