#include "host/arrays/extent_store.h"

#include "base/message.h"
#include "base/notice.h"
#include "base/soft_limit.h"
#include "budget/ledger.h"

namespace oversub::host {
namespace {

// Closing a file is the one way to free it that writes nothing on any filesystem, so large arrays
// get files of their own while descriptors are plentiful.
constexpr Bytes kWorthAFile = 64 * kMiB;
constexpr int kMostFiles = 64;
constexpr Bytes kLargestCommonFile = 1024 * kGiB;

// In the extents of this process's own files.
constinit std::atomic<Bytes> g_promised{0};

}  // namespace

Extent::~Extent() {
  if (!file_->is_inherited()) {
    Ledger::instance().spill.refund(span_.size);
    g_promised -= span_.size;
  }
  if (file_.use_count() == 1 || !in_common_file_) return;
  file_->stop_counting(span_);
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
    auto offset = file->append(size);
    if (offset && !disk_has_room_for(g_promised + size, *file)) {
      file->discard({*std::exchange(offset, std::nullopt), size});
      errno = ENOSPC;
    }
    if (offset) {
      g_promised += size;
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

// Some filesystems, ZFS for one, accept a reservation and set nothing aside.
bool ExtentStore::disk_has_room_for(Bytes promised, const ArrayFile& newest) {
  const Bytes free = newest.free_on_disk();
  if (free >= promised) return true;
  Bytes set_aside = 0;
  for (const auto& each : files_) {
    if (const auto file = each.lock()) set_aside += file->blocks();
  }
  return set_aside + free >= promised;
}

std::shared_ptr<ArrayFile> ExtentStore::file_for(Bytes size) {
  const auto most_files = std::min<rlim_t>(kMostFiles, soft_limit(RLIMIT_NOFILE) / 16);
  const bool gets_its_own =
      size >= kWorthAFile && static_cast<rlim_t>(ArrayFile::open_count()) < most_files;
  auto file = gets_its_own ? nullptr : common_.lock();
  const Bytes largest = std::min<Bytes>(kLargestCommonFile, soft_limit(RLIMIT_FSIZE));
  if (file && file->size() + size + 2 * kHugePage <= largest) return file;
  file = new_file();
  if (!file && kept_) common_ = file = kept_;
  if (!gets_its_own) common_ = file;
  return file;
}

std::shared_ptr<ArrayFile> ExtentStore::new_file() {
  std::erase_if(files_, [](const auto& file) { return file.expired(); });
  auto file = ArrayFile::create(folder_);
  if (file) files_.push_back(file);
  return file;
}

void ExtentStore::keep_a_file_for(uid_t user) {
  if (!kept_ && !folder_.empty()) kept_ = new_file();
  for (const auto& each : files_) {
    if (const auto file = each.lock()) file->give_to(user);
  }
}

void ExtentStore::forget_files() {
  common_.reset();
  files_.clear();
  g_promised = 0;
  kept_.reset();
}

}  // namespace oversub::host
