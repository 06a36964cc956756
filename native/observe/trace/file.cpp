#include "observe/trace/file.h"

#include <fcntl.h>
#include <linux/magic.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <sys/vfs.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <filesystem>
#include <optional>
#include <random>
#include <stdexcept>
#include <thread>
#include <utility>

#include "base/notice.h"
#include "base/own_threads.h"

namespace oversub::trace {
namespace {

// "<run>:<path>": tells a descendant that the trace in that file is of its own run.
constexpr const char* kRunVariable = "OVERSUB_TRACE_RUN";
// Enough for most programs. The rest of a slot is a hole, since a job may have many processes.
constexpr Bytes kReservedInASlot = 64 * kKiB;
constexpr Bytes kCacheStep = 4 * kMiB;

[[noreturn]] void refuse(const std::string& path, const std::string& reason) {
  throw std::runtime_error("cannot write a trace to " + path + ": " + reason);
}

class OpenFile : public Descriptor {
 public:
  OpenFile(const std::string& path, int flags)
      : Descriptor(open(path.c_str(), flags | O_CLOEXEC | O_NONBLOCK | O_NOCTTY, 0666)) {}

  // Where the filesystem has no locks, nobody is taken to be writing.
  bool lock() const { return flock(get(), LOCK_EX | LOCK_NB) == 0 || errno != EWOULDBLOCK; }

  // The run that wrote it, if it is a trace.
  std::optional<std::uint64_t> run() const {
    format::Header header{};
    if (pread(get(), &header, sizeof header, 0) < std::ssize(format::kMagic) ||
        !std::ranges::equal(header.magic, format::kMagic)) {
      return std::nullopt;
    }
    return header.run;
  }
};

OpenFile open_first(const std::string& path) {
  struct stat status;
  if (stat(path.c_str(), &status) == 0 && !S_ISREG(status.st_mode)) {
    refuse(path, S_ISDIR(status.st_mode) ? "it is a folder" : "it is not an ordinary file");
  }
  OpenFile file(path, O_RDWR | O_CREAT);
  if (file.get() < 0 || fstat(file.get(), &status) != 0) refuse(path, std::strerror(errno));
  if (status.st_size > 0 && !file.run()) {
    refuse(path, "the file exists and is not a trace; remove it, or choose another name");
  }
  return file;
}

OpenFile open_beside(const std::string& path) {
  const std::string stem = path + "." + std::to_string(getpid());
  for (int attempt = 0;; ++attempt) {
    const std::string name = attempt ? stem + "-" + std::to_string(attempt) : stem;
    OpenFile file(name, O_RDWR | O_CREAT | O_EXCL);
    if (file.get() >= 0) return file;
    if (errno != EEXIST) refuse(name, std::strerror(errno));
  }
}

std::optional<std::uint64_t> inherited_run(const std::string& path) {
  const char* value = std::getenv(kRunVariable);
  if (!value) return std::nullopt;
  char* rest;
  const std::uint64_t run = std::strtoull(value, &rest, 10);
  return rest == ":" + path ? std::optional(run) : std::nullopt;
}

void pass_on(std::uint64_t run, const std::string& path) {
  if (inherited_run(path) == run) return;
  setenv(kRunVariable, (std::to_string(run) + ":" + path).c_str(), 1);
}

std::uint64_t new_run() {
  std::random_device random;
  return std::uint64_t{random()} << 32 | random();
}

// The files of the run's other processes go with it, unless they are still being written.
void erase_run(const OpenFile& first, const std::string& path) {
  namespace fs = std::filesystem;
  if (const auto run = first.run()) {
    std::error_code error;
    const std::string stem = fs::path(path).filename().string() + ".";
    for (fs::directory_iterator entry(fs::path(path).parent_path(), error), end; entry != end;
         entry.increment(error)) {
      const std::string name = entry->path().filename();
      if (!name.starts_with(stem) ||
          name.find_first_not_of("0123456789-", stem.size()) != name.npos)
        continue;
      const OpenFile other(entry->path(), O_RDWR | O_NOFOLLOW);
      format::Header header{};
      // A copy that the user has numbered is not named after its process.
      if (other.run() == run && pread(other.get(), &header, sizeof header, 0) > 0 &&
          std::strtoul(name.c_str() + stem.size(), nullptr, 10) == header.pid && other.lock()) {
        unlink(entry->path().c_str());
      }
    }
  }
  if (ftruncate(first.get(), 0) != 0) refuse(path, std::strerror(errno));
}

std::pair<OpenFile, std::uint64_t> claim(const std::string& path) {
  const auto inherited = inherited_run(path);
  OpenFile first = open_first(path);
  for (int attempt = 0; attempt < 500; ++attempt) {
    if (first.lock()) {
      if (inherited && first.run()) return {open_beside(path), *inherited};
      erase_run(first, path);
      return {std::move(first), inherited ? *inherited : new_run()};
    }
    // Its writer lives, so this is another rank of one job, even if not a descendant.
    if (const auto run = first.run()) {
      if (run != inherited) {
        notice("another process is writing " + path + ", so this one's trace goes beside it");
      }
      return {open_beside(path), *run};
    }
    std::this_thread::sleep_for(10ms);
  }
  refuse(path, "another process has locked it");
}

std::uint64_t nanoseconds_of(auto instant) {
  return std::chrono::nanoseconds(instant.time_since_epoch()).count();
}

}  // namespace

void File::begin_run(const std::string& path) {
  const OpenFile first = open_first(path);
  if (inherited_run(path) || !first.lock()) return;
  erase_run(first, path);
  pass_on(new_run(), path);
}

Bytes File::slot_size(Bytes limit) { return std::min(limit / 16, 512 * kKiB); }

File::File(const std::string& path, Bytes limit, Instant zero)
    : slot_size_(slot_size(limit)), size_(log_start(limit)) {
  auto [file, run] = claim(path);
  file.lock();
  descriptor_ = file.get();
  identity_ = FileIdentity(descriptor_);

  format::Header header{
      .version = format::kVersion,
      .slot_size = static_cast<std::uint32_t>(slot_size_),
      .run = run,
      .wall_clock = nanoseconds_of(std::chrono::system_clock::now() - since(zero)),
      .steady_clock = nanoseconds_of(zero),
      .limit = limit,
      .pid = static_cast<std::uint32_t>(getpid()),
      .parent = static_cast<std::uint32_t>(getppid())};
  std::ranges::copy(format::kMagic, header.magic);
  header.checksum = format::checksum(format::bytes_of(header).first(sizeof header - 4));
  int error = write_at(0, format::bytes_of(header));
  if (!error && ftruncate(descriptor_, size_) != 0) error = errno;
  // With these blocks in hand, the totals stay current on a disk that fills up.
  for (int slot = 0; slot < 2 && !error; ++slot) {
    error = posix_fallocate(descriptor_, sizeof header + slot * slot_size_, kReservedInASlot);
  }
  if (error) refuse(path, std::strerror(error));
  pass_on(run, path);
  file.release();
}

// Where Linux gives us no table of our own, the program may have this number for a file of its own.
bool File::is_still_ours() const { return FileIdentity(descriptor_) == identity_; }

int File::write_at(Bytes offset, format::Piece bytes) {
  int error;
  with_own_files([&] { error = write_with_own_files(offset, bytes); });
  return error;
}

int File::write_with_own_files(Bytes offset, format::Piece bytes) {
  if (!is_still_ours()) return EBADF;
  while (!bytes.empty()) {
    const ssize_t written = pwrite(descriptor_, bytes.data(), bytes.size(), offset);
    if (written < 0 && errno == EINTR) continue;
    if (written <= 0) return written < 0 ? errno : ENOSPC;
    bytes = bytes.subspan(written);
    offset += written;
  }
  return 0;
}

bool File::append(format::Piece frame) {
  if (error_) return false;
  error_ = write_at(size_, frame);
  if (!error_) size_ += frame.size();
  // If even this fails, the reader finds a torn tail.
  if (error_) {
    with_own_files([&] { std::ignore = is_still_ours() && ftruncate(descriptor_, size_); });
  }
  return !error_;
}

void File::replace_state(format::Piece frame) {
  const int error = write_at(sizeof(format::Header) + next_slot_ * slot_size_, frame);
  if (!error) next_slot_ ^= 1;
  if (!error_) error_ = error;
}

void File::shed_cache(Bytes end) {
  // The pages that will be written again stay, or they would have to be read back first.
  const Bytes start = sizeof(format::Header) + 2 * slot_size_;
  end = round_down(end, kCacheStep);
  if (end <= std::max(start, written_back_) || !is_still_ours()) return;
  // This starts writing dirty pages, and drops those that the last call made clean.
  posix_fadvise(descriptor_, start, end - start, POSIX_FADV_DONTNEED);
  written_back_ = end;
}

bool File::is_in_memory() const {
  struct statfs system;
  return fstatfs(descriptor_, &system) == 0 &&
         (system.f_type == TMPFS_MAGIC || system.f_type == RAMFS_MAGIC);
}

}  // namespace oversub::trace
