#include "host/array_file.h"

#include <fcntl.h>
#include <linux/magic.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/vfs.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstring>

#include "common/notice.h"
#include "host/ending.h"
#include "host/message.h"
#include "ledger/ledger.h"

namespace oversub::host {
namespace {

// Newer than the headers that we may be built with: Linux 6.5 and 5.14.
constexpr long kCachestat = 451;
constexpr int kPopulateRead = 22;

// Closing a file is the one way to free it that writes nothing on any filesystem, so large arrays
// get files of their own while descriptors are plentiful.
constexpr Bytes kWorthAFile = 64 * kMiB;
constexpr int kMostFiles = 64;
constexpr Bytes kLargestCommonFile = 1024 * kGiB;

constinit std::atomic<int> g_open_files{0};

rlim_t soft_limit(int resource) {
  rlimit limit{};
  getrlimit(resource, &limit);
  return limit.rlim_cur;
}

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

void require_written(int result) {
  if (result == 0 || errno == EBADF || errno == EINTR || errno == ENOMEM) return;
  end_with_data_lost(Message("writing the spill file failed (%s)", std::strerror(errno)).c_str());
}

}  // namespace

std::shared_ptr<ArrayFile> ArrayFile::create(const std::string& folder) {
  int fd = open(folder.c_str(), O_TMPFILE | O_EXCL | O_RDWR | O_CLOEXEC, 0600);
  if (fd < 0 && (errno == EOPNOTSUPP || errno == EISDIR)) {
    std::string name = folder + "/oversub-XXXXXX";
    fd = mkostemp(name.data(), O_CLOEXEC);
    if (fd >= 0) unlink(name.c_str());
  }
  return fd < 0 ? nullptr : std::make_shared<ArrayFile>(fd);
}

int ArrayFile::open_count() { return g_open_files; }

ArrayFile::ArrayFile(int fd) : fd_(fd) {
  ++g_open_files;
  if (struct stat file; fstat(fd, &file) == 0) {
    device_ = file.st_dev;
    inode_ = file.st_ino;
  }
  if (struct statfs disk; fstatfs(fd, &disk) == 0) {
    owns_its_cache_ = disk.f_type == EXT4_SUPER_MAGIC || disk.f_type == XFS_SUPER_MAGIC ||
                      disk.f_type == BTRFS_SUPER_MAGIC || disk.f_type == F2FS_SUPER_MAGIC;
  }
}

ArrayFile::~ArrayFile() {
  --g_open_files;
  if (lease_mapping_) munmap(lease_mapping_, 1);
  if (fd() >= 0) close(fd_);
}

int ArrayFile::fd() const {
  struct stat file;
  return fstat(fd_, &file) == 0 && file.st_dev == device_ && file.st_ino == inode_ ? fd_ : -1;
}

std::optional<Bytes> ArrayFile::append(Bytes size) {
  if (!unwanted_.empty()) has_other_readers();
  // The gap keeps one extent's read-ahead out of the next.
  const Bytes offset = size_ ? round_up(size_, kHugePage) + kHugePage : 0;
  if (offset + size > soft_limit(RLIMIT_FSIZE)) {
    errno = EFBIG;
    return std::nullopt;
  }
  int result;
  while ((result = fallocate(fd(), 0, offset, size)) != 0 && errno == EINTR) {
  }
  if (result != 0 && errno == EOPNOTSUPP) result = ftruncate(fd(), offset + size);
  if (result != 0) {
    const int error = errno;
    discard({offset, size});
    errno = error;
    return std::nullopt;
  }
  size_ = offset + size;
  return offset;
}

void ArrayFile::discard(Span span) {
  fallocate(fd(), FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, span.offset,
            round_up(span.size, kHugePage) + kHugePage);
}

bool ArrayFile::map(char* address, Span span, int sharing) const {
  if (mmap(address, span.size, PROT_READ | PROT_WRITE, sharing | MAP_FIXED | MAP_NORESERVE, fd(),
           span.offset) == MAP_FAILED) {
    return false;
  }
  // Makes the kernel read and cache in huge pages, which is several times as fast.
  if (span.size >= kHugePage) madvise(address, span.size, MADV_HUGEPAGE);
  return true;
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

std::optional<Bytes> ArrayFile::cached(Span span) const {
  struct {
    std::uint64_t cached, dirty, writing, evicted, recently_evicted;
  } pages;
  if (!owns_its_cache_ || syscall(kCachestat, fd(), &span, &pages, 0) != 0) return std::nullopt;
  return pages.cached * getpagesize();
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

void ArrayFile::prepare_lease() {
  if (inherited_) return;
  lease_ = open(Message("/proc/self/fd/%d", fd()).c_str(), O_RDONLY | O_CLOEXEC);
  if (lease_ < 0 || flock(lease_, LOCK_SH | LOCK_NB) != 0) lent_for_good_ = true;
}

void ArrayFile::keep_lease_in_child() {
  inherited_ = true;
  if (lease_ < 0) return;
  // A mapping keeps the lock even if the child closes every descriptor, and ends with exec or exit.
  void* mapping = mmap(nullptr, 1, PROT_NONE, MAP_PRIVATE, lease_, 0);
  if (mapping != MAP_FAILED) lease_mapping_ = mapping;
  // A write error is told once to each open file: do not take the parent's.
  dup3(lease_, fd_, O_CLOEXEC);
  close(std::exchange(lease_, -1));
}

void ArrayFile::drop_lease_in_parent() {
  if (lease_ >= 0) close(std::exchange(lease_, -1));
}

bool ArrayFile::has_other_readers() {
  if (inherited_ || lent_for_good_ || flock(fd(), LOCK_EX | LOCK_NB) != 0) return true;
  flock(fd_, LOCK_UN);
  for (const Span span : unwanted_) discard(span);
  unwanted_.clear();
  return false;
}

void ArrayFile::discard_when_unshared(Span span) {
  if (!inherited_) unwanted_.push_back(span);
}

Extent::~Extent() {
  if (!file_->is_inherited()) Ledger::instance().spill.refund(span_.size);
  if (file_.use_count() == 1 || !in_common_file_) return;
  if (is_writable()) {
    file_->discard(span_);
  } else {
    file_->discard_when_unshared(span_);
  }
}

bool Extent::is_writable() {
  if (lent_) lent_ = file_->has_other_readers();
  return !lent_;
}

std::shared_ptr<Extent> ExtentStore::reserve(Bytes size) {
  Account& spill = Ledger::instance().spill;
  if (folder_.empty() || !spill.charge(size)) {
    errno = kOverBudget;
    return nullptr;
  }
  if (auto file = file_for(size)) {
    if (auto offset = file->append(size)) {
      if (!std::exchange(announced_, true)) {
        notice(Message("host arrays no longer fit in RAM; spilling them to %s", folder_.c_str()));
      }
      return std::make_shared<Extent>(file, Span{*offset, size}, file == common_.lock());
    }
    const int error = errno;
    if (file == common_.lock()) common_.reset();
    file.reset();
    errno = error;
  }
  spill.refund(size);
  return nullptr;
}

std::shared_ptr<ArrayFile> ExtentStore::file_for(Bytes size) {
  const auto most_files = std::min<rlim_t>(kMostFiles, soft_limit(RLIMIT_NOFILE) / 16);
  if (size >= kWorthAFile && static_cast<rlim_t>(ArrayFile::open_count()) < most_files) {
    return ArrayFile::create(folder_);
  }
  auto file = common_.lock();
  const Bytes largest = std::min<Bytes>(kLargestCommonFile, soft_limit(RLIMIT_FSIZE));
  if (!file || file->size() + size + 2 * kHugePage > largest) {
    common_ = file = ArrayFile::create(folder_);
  }
  return file;
}

}  // namespace oversub::host
