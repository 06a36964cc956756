#include "gpu/tiers/spill_file.h"

#include <fcntl.h>
#include <linux/fs.h>
#include <sys/ioctl.h>
#include <sys/stat.h>
#include <sys/statvfs.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <system_error>

#include "base/own_threads.h"
#include "base/soft_limit.h"

namespace oversub {
namespace {

constexpr Bytes kBlock = 2 * kMiB;

// Calls `visit(index of first block, file offset, size)` for each run of adjacent blocks.
template <class Visit>
void for_each_run(const SpillFile::Blocks& blocks, Visit visit) {
  for (std::size_t first = 0, next = 1; first < blocks.size(); first = next++) {
    while (next < blocks.size() && blocks[next] == blocks[next - 1] + 1) ++next;
    visit(first, blocks[first] * kBlock, (next - first) * kBlock);
  }
}

std::array<Span, 1> all_of(const SpillFile::Blocks& blocks) {
  return {Span{0, blocks.size() * kBlock}};
}

[[noreturn]] void fail(int error, const std::string& action) {
  throw std::system_error(error, std::generic_category(), action);
}

void punch(int descriptor, const SpillFile::Blocks& blocks) {
  for_each_run(blocks, [&](std::size_t, Bytes offset, Bytes size) {
    // Where holes are not supported, the space comes back when the file closes.
    fallocate(descriptor, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, offset, size);
  });
}

Bytes space_held_by(int descriptor) {
  struct stat file;
  return fstat(descriptor, &file) == 0 ? file.st_blocks * Bytes{512} : 0;
}

// Has Btrfs rewrite blocks in place, so that a reservation outlasts the first write.
void forbid_copy_on_write(int descriptor) {
  int flags = 0;
  if (ioctl(descriptor, FS_IOC_GETFLAGS, &flags) != 0) return;
  flags |= FS_NOCOW_FL;
  ioctl(descriptor, FS_IOC_SETFLAGS, &flags);
}

bool is_for_want_of_space(const std::system_error& error) {
  return error.code().value() == ENOSPC || error.code().value() == EDQUOT;
}

}  // namespace

SpillFile::~SpillFile() {
  if (descriptor_ >= 0) close(descriptor_);
  account_.refund(reserved_);
}

void SpillFile::close_in_child() {
  if (const int descriptor = descriptor_.exchange(-1); descriptor >= 0) close(descriptor);
}

Bytes SpillFile::room() const {
  if (folder_.empty()) return 0;
  const Bytes in_budget = excess(reserved_, used_) + round_down(account_.room(), kBlock);
  if (reservations_hold_) return in_budget;
  if (since(measured_at_) > 100ms) measure_disk();
  return std::min(in_budget, excess(reach_, used_));
}

Bytes SpillFile::sure_room() const {
  const bool is_stuck = Clock::now() < grows_again_at_.load();
  return is_stuck ? std::min(room(), excess(reserved_, used_)) : room();
}

void SpillFile::measure_disk() const {
  struct statvfs disk;
  const bool is_known = fstatvfs(descriptor_, &disk) == 0 && disk.f_blocks > 0;
  const Bytes unused = is_known ? Bytes{disk.f_bavail} * disk.f_frsize : account_.limit();
  reach_ = round_down(space_held_by(descriptor_) + unused, kBlock);
  measured_at_ = Clock::now();
}

void SpillFile::open() {
  const int descriptor = open_unnamed_file(folder_.c_str());
  if (descriptor < 0) fail(errno, "cannot create a spill file in " + folder_);
  fcntl(descriptor, F_SETFL, O_DIRECT);  // Refused where the filesystem has no direct I/O.
  forbid_copy_on_write(descriptor);
  descriptor_ = descriptor;
}

void SpillFile::grow(Bytes bytes) {
  const std::string action = "cannot reserve " + format_bytes(bytes) + " in " + folder_;
  if (folder_.empty() || !account_.charge(bytes)) fail(EDQUOT, action);

  Blocks blocks;
  auto hole = holes_.begin();
  std::uint32_t end = end_;
  try {
    while (blocks.size() * kBlock < bytes) blocks.push_back(hole != holes_.end() ? *hole++ : end++);
    // Past this limit the kernel would send SIGXFSZ.
    if (end * kBlock > soft_limit(RLIMIT_FSIZE)) fail(EFBIG, action);
    if (descriptor_ < 0) open();
    for_each_run(blocks, [&](std::size_t, Bytes offset, Bytes size) {
      while (fallocate(descriptor_, 0, offset, size) != 0 && errno != EOPNOTSUPP) {
        if (errno != EINTR) fail(errno, action);
      }
    });
    if (space_held_by(descriptor_) < reserved_ + bytes) reservations_hold_ = false;
    if (!reservations_hold_) {
      measure_disk();
      if (reserved_ + bytes > reach_) fail(ENOSPC, action);
    }
  } catch (...) {
    if (descriptor_ >= 0) punch(descriptor_, blocks);
    account_.refund(bytes);
    throw;
  }
  holes_.erase(holes_.begin(), hole);
  end_ = end;
  free_.insert(blocks.begin(), blocks.end());
  reserved_ += bytes;
}

void SpillFile::reserve(Bytes total) {
  std::lock_guard lock(mutex_);
  if (total > reserved_) grow(round_up(total - reserved_, kBlock));
}

void SpillFile::trim(Bytes total) {
  std::lock_guard lock(mutex_);
  Blocks blocks;
  while (!free_.empty() && reserved_ >= total + kBlock) {
    blocks.push_back(free_.extract(std::prev(free_.end())).value());
    reserved_ -= kBlock;
  }
  std::ranges::reverse(blocks);
  punch(descriptor_, blocks);
  holes_.insert(blocks.begin(), blocks.end());
  account_.refund(blocks.size() * kBlock);
}

SpillFile::Blocks SpillFile::take(Bytes size) {
  std::lock_guard lock(mutex_);
  try {
    if (size > free_.size() * kBlock) grow(size - free_.size() * kBlock);
  } catch (const std::system_error&) {
    grows_again_at_ = Clock::now() + 1s;
    throw;
  }
  Blocks blocks(size / kBlock);
  for (std::uint32_t& block : blocks) block = free_.extract(free_.begin()).value();
  used_ += size;
  return blocks;
}

void SpillFile::give(Blocks& blocks) {
  if (blocks.empty()) return;
  std::lock_guard lock(mutex_);
  free_.insert(blocks.begin(), blocks.end());
  used_ -= blocks.size() * kBlock;
  blocks.clear();
}

void SpillFile::write(const Blocks& blocks, std::byte* data, std::span<const Span> changes) {
  try {
    transfer(runs_of(blocks, data, changes), true);
  } catch (const std::system_error& error) {
    if (!is_for_want_of_space(error)) throw;
    free_stale_space(blocks);
    transfer(runs_of(blocks, data, all_of(blocks)), true);
  }
}

void SpillFile::free_stale_space(const Blocks& being_replaced) {
  std::lock_guard lock(mutex_);
  punch(descriptor_, being_replaced);
  punch(descriptor_, {free_.begin(), free_.end()});
  measure_disk();
  reservations_hold_ = false;
}

void SpillFile::read(const Blocks& blocks, std::byte* data) {
  transfer(runs_of(blocks, data, all_of(blocks)), false);
}

std::vector<SpillFile::Run> SpillFile::runs_of(const Blocks& blocks, std::byte* data,
                                               std::span<const Span> parts) {
  std::vector<Run> runs;
  for_each_run(blocks, [&](std::size_t first, Bytes offset, Bytes size) {
    const Bytes start = first * kBlock;
    for (const Span part : parts) {
      const Bytes begin = std::max(start, part.offset);
      const Bytes end = std::min(start + size, part.offset + part.size);
      if (begin < end) runs.push_back({data + begin, offset + begin - start, end - begin});
    }
  });
  return runs;
}

void SpillFile::transfer(std::span<const Run> runs, bool writing) {
  const int file = descriptor_;
  const auto action = [&] {
    return std::string(writing ? "cannot write" : "cannot read") + " the spill file in " + folder_;
  };
  const bool direct = fcntl(file, F_GETFL) & O_DIRECT;
  std::unique_lock only_writer(buffered_write_, std::defer_lock);
  if (writing && !direct) only_writer.lock();
  for (const auto& [data, offset, size] : runs) {
    for (Bytes done = 0; done < size;) {
      const ssize_t count = writing ? pwrite(file, data + done, size - done, offset + done)
                                    : pread(file, data + done, size - done, offset + done);
      if (count > 0) {
        done += count;
      } else if (count == 0) {
        fail(EIO, action());
      } else if (direct && (errno == EINVAL || errno == EFAULT)) {
        // Some filesystems and drivers take the flag and then refuse the transfer.
        if (fcntl(file, F_SETFL, 0) != 0) fail(errno, action());
        return transfer(runs, writing);
      } else if (errno != EINTR) {
        fail(errno, action());
      }
    }
  }
  if (fcntl(file, F_GETFL) & O_DIRECT) return;
  if (direct) return transfer(runs, writing);  // It may have been buffered.
  // Otherwise the page cache would hold the very memory that spilling is meant to free.
  if (writing && fdatasync(file) != 0) fail(errno, action());
  for (const Run& run : runs) posix_fadvise(file, run.offset, run.size, POSIX_FADV_DONTNEED);
}

}  // namespace oversub
