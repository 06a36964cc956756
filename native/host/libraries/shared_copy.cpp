#include "host/libraries/shared_copy.h"

#include <fcntl.h>
#include <sys/prctl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <atomic>
#include <cerrno>

#include "base/descriptor.h"
#include "base/soft_limit.h"
#include "budget/ledger.h"
#include "host/arrays/arrays.h"

namespace oversub::host {
namespace {

// The sticky bit means nothing to a file, and marks ours for whoever maps one.
constexpr mode_t kModeOfCopy = S_IFREG | S_ISVTX | S_IRUSR | S_IWUSR;

constinit std::atomic<rlim_t> g_copies{0};

}  // namespace

std::unique_ptr<SharedCopy> SharedCopy::create(Bytes size) {
  const std::string& folder = Arrays::instance().store.folder();
  // After a change of user, /proc keeps a process's descriptors from its children.
  const bool is_reachable = prctl(PR_GET_DUMPABLE) == 1;
  Account& spill = Ledger::instance().spill;
  if (folder.empty() || !is_reachable || size >= soft_limit(RLIMIT_FSIZE) || !spill.charge(size)) {
    return nullptr;
  }
  int descriptor = -1;
  with_own_files([&] {
    Descriptor file(open_unnamed_file(folder.c_str()));
    if (file.get() < 0 || fchmod(file.get(), kModeOfCopy & ~S_IFMT) != 0) return;
    if (fallocate(file.get(), FALLOC_FL_KEEP_SIZE, 0, size) == 0 || errno == EOPNOTSUPP) {
      descriptor = file.release();
    }
  });
  if (descriptor < 0) return spill.refund(size), nullptr;
  return std::unique_ptr<SharedCopy>(new SharedCopy(descriptor, size));
}

bool SharedCopy::are_too_many() { return g_copies >= soft_limit(RLIMIT_NOFILE) / 2; }

bool SharedCopy::is_one(int descriptor) {
  struct stat file;
  return fstat(descriptor, &file) == 0 && file.st_nlink == 0 && file.st_mode == kModeOfCopy;
}

SharedCopy::SharedCopy(int descriptor, Bytes size)
    : descriptor_(descriptor), size_(size), link_(descriptor), owner_(getpid()) {
  ++g_copies;
}

SharedCopy::~SharedCopy() {
  --g_copies;
  if (owner_ != getpid()) return;
  // The last close frees the cache, which is not brief enough for the thread with our files.
  const Descriptor last(open(path(), O_PATH | O_CLOEXEC));
  with_own_files([&] { close(descriptor_); });
  Ledger::instance().spill.refund(size_);
}

}  // namespace oversub::host
