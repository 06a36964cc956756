#pragma once

#include <sys/types.h>

#include <atomic>
#include <cerrno>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "common/bytes.h"

namespace oversub::host {

// The largest unit of the page cache, and of read-ahead.
inline constexpr Bytes kHugePage = 2 * kMiB;

struct Span {
  Bytes offset = 0;
  Bytes size = 0;
};

// A file with no name that only its owner can read. Offsets are handed out once and never reused.
// The I/O functions are thread-safe; the rest need the lock of the arrays.
class ArrayFile {
 public:
  // Null, with errno set, on failure.
  static std::shared_ptr<ArrayFile> create(const std::string& folder);
  static int open_count();

  explicit ArrayFile(int fd);
  ~ArrayFile();
  ArrayFile(const ArrayFile&) = delete;
  ArrayFile& operator=(const ArrayFile&) = delete;

  // Takes the disk blocks now, so that a full disk is an error here and not a SIGBUS later.
  std::optional<Bytes> append(Bytes size);
  void discard(Span span);
  Bytes size() const { return size_; }

  bool map(char* address, Span span, int sharing) const;
  bool write(const char* bytes, Span span) const;
  // Nothing where the kernel cannot tell.
  std::optional<Bytes> cached(Span span) const;
  void start_reading(Span span) const;
  void start_writing(Span span) const;
  // These two end the program if any write to the file has failed: the kernel has let the data go.
  void finish_writing(Span span) const;
  void check_writes() const;
  // Drops the pages that are clean and that nobody maps.
  void drop(Span span) const;

  // A forked child reads the file as it was at the fork, for as long as it holds a lease.
  void prepare_lease();
  void keep_lease_in_child();
  void drop_lease_in_parent();
  bool is_inherited() const { return inherited_; }
  bool has_other_readers();
  void discard_when_unshared(Span span);

 private:
  // -1 if the program has closed our descriptor; its number may be another file's by now.
  int fd() const;

  const int fd_;
  dev_t device_ = 0;
  ino_t inode_ = 0;
  // Stacked filesystems, such as a container's overlay, ignore cachestat and sync_file_range.
  bool owns_its_cache_ = false;
  Bytes size_ = 0;

  int lease_ = -1;
  void* lease_mapping_ = nullptr;
  bool lent_for_good_ = false;
  bool inherited_ = false;
  std::vector<Span> unwanted_;
};

// Disk space that is reserved in a file and charged to the spill budget.
class Extent {
 public:
  Extent(std::shared_ptr<ArrayFile> file, Span span, bool in_common_file)
      : file_(std::move(file)), span_(span), in_common_file_(in_common_file) {}
  ~Extent();
  Extent(const Extent&) = delete;
  Extent& operator=(const Extent&) = delete;

  const std::shared_ptr<ArrayFile>& file() const { return file_; }
  Span span() const { return span_; }

  void lend() { lent_ = true; }
  // False while another process may read it.
  bool is_writable();

 private:
  std::shared_ptr<ArrayFile> file_;
  Span span_;
  bool in_common_file_;
  bool lent_ = false;
};

// Hands out extents, within a bounded number of descriptors.
class ExtentStore {
 public:
  void set_folder(std::string folder) { folder_ = std::move(folder); }
  const std::string& folder() const { return folder_; }

  // An errno that no disk gives.
  static constexpr int kOverBudget = ERANGE;

  // Null on failure, with errno set.
  std::shared_ptr<Extent> reserve(Bytes size);

  // A forked child must not append to its parent's file.
  void forget_files() { common_.reset(); }

 private:
  std::shared_ptr<ArrayFile> file_for(Bytes size);

  std::string folder_;
  std::weak_ptr<ArrayFile> common_;
  bool announced_ = false;
};

}  // namespace oversub::host
