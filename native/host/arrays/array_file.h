#pragma once

#include <sys/mman.h>
#include <sys/types.h>
#include <unistd.h>

#include <atomic>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "base/bytes.h"
#include "base/descriptor.h"
#include "host/arrays/mappings.h"
#include "host/arrays/read_size.h"

namespace oversub::host {

// A file with no name that only its owner can read. Offsets are handed out once and never reused.
// Its descriptor is among oversub's own, and `cached` to `drop` are for threads that have those.
// They are thread-safe; the rest need the lock of the arrays.
class ArrayFile {
 public:
  // Null, with errno set, on failure.
  static std::shared_ptr<ArrayFile> create(const std::string& folder);
  static int open_count();
  // What a fault reads there under ReadSize::kCluster, up to two huge pages. For our own threads.
  static Bytes cluster_size(const std::string& folder);

  explicit ArrayFile(int fd);
  ~ArrayFile();
  ArrayFile(const ArrayFile&) = delete;
  ArrayFile& operator=(const ArrayFile&) = delete;

  // Takes the disk blocks now, so that a full disk is an error here and not a SIGBUS later.
  std::optional<Bytes> append(Bytes size);
  void discard(Span span) const;
  Bytes size() const { return size_; }
  // What the disk has set aside for it, which on ZFS is only what has been written.
  Bytes blocks() const;
  Bytes free_on_disk() const;

  // For a program that is about to become that user.
  void give_to(uid_t user) const;

  // A shared mapping is left out of any fork that we do not see: it would join parent and child.
  bool map(char* address, Span span, int sharing, int protection = PROT_READ | PROT_WRITE) const;
  bool is_behind(const Mapping& mapping) const { return mapping.file == as_mapped_; }

  // Of the processes that map a span since a fork, one counts its cache, and says so by a lock.
  void start_counting(Span span) const;
  void stop_counting(Span span) const;
  std::optional<pid_t> other_that_counts(Span span) const;

  // Nothing where the kernel cannot tell.
  std::optional<Bytes> cached(Span span) const;
  std::optional<Bytes> dirty(Span span) const;
  bool write(const char* bytes, Span span) const;
  void start_reading(Span span) const;
  void start_writing(Span span) const;
  // These two end the program if any write to the file has failed: the kernel has let the data go.
  void finish_writing(Span span) const;
  void check_writes() const;
  // Drops the pages that are clean and that nobody maps.
  void drop(Span span) const;

  // A forked child reads the file as it was at the fork, for as long as it holds a lease.
  void prepare_lease();
  // Returns the descriptor that the child is to take among its own, or -1.
  int keep_lease_in_child();
  void drop_lease_in_parent();
  bool is_inherited() const { return inherited_; }
  bool has_other_readers();
  void discard_when_unshared(Span span);

 private:
  // -1 if the number is another file's. That can be where Linux gives us no table of our own.
  int fd() const;
  struct CacheCounts {
    std::uint64_t cached, dirty, writing, evicted, recently_evicted;
  };
  std::optional<CacheCounts> count_pages(Span span) const;
  bool take_blocks(Span span) const;
  void lock(Span span, short type) const;

  int fd_;
  pid_t process_ = getpid();
  FileIdentity identity_;
  MappedFile as_mapped_;
  // Stacked filesystems, such as a container's overlay, ignore cachestat and sync_file_range.
  bool owns_its_cache_ = false;
  Bytes size_ = 0;

  int lease_ = -1;
  void* lease_mapping_ = nullptr;
  bool lent_for_good_ = false;
  bool inherited_ = false;
  std::vector<Span> unwanted_;
};

}  // namespace oversub::host
