#include "host/libraries/ram_files.h"

#include <dirent.h>
#include <sys/stat.h>
#include <sys/sysmacros.h>

#include <cstdio>
#include <memory>
#include <set>

#include "base/message.h"
#include "base/proc_file.h"
#include "budget/other_processes.h"

namespace oversub::host {
namespace {

// Less than this is not worth a walk of every page table.
constexpr Bytes kLittleInFiles = 4 * kMiB;
// Nor are files that are gone by then, as a DataLoader's batches are.
constexpr Duration kBriefLife = 500ms;

// From a line of smaps that begins a mapping.
std::optional<std::pair<dev_t, ino_t>> file_of_mapping(std::string_view line) {
  const std::string head(line.substr(0, 100));
  unsigned high, low;
  unsigned long inode;
  if (std::sscanf(head.c_str(), "%*x-%*x %*s %*x %x:%x %lu", &high, &low, &inode) != 3) return {};
  return std::pair{makedev(high, low), inode};
}

}  // namespace

bool ram_files_have_changed(const BudgetTable& budget, Bytes tolerance) {
  const BudgetSlot& own = budget.own();
  return budget.header().has_ram_files &&
         (own.shared_at_scan > own.shared + tolerance ||
          machine_shared_memory() > budget.header().machine_shared + tolerance);
}

void RamFiles::measure(BudgetHeader& header, std::span<const pid_t> processes, Bytes tolerance) {
  header.has_ram_files = !files_.empty();
  take_reports(header);
  if (!files_.empty()) header.has_ram_files = true;
  for (auto& [id, file] : files_) file.size = ~Bytes{0}, file.mapped = 0;
  const Bytes total = read_sizes();
  Bytes lasting = 0;
  for (const auto& [id, file] : files_)
    lasting += since(file.reported_at) > kBriefLife ? file.size : 0;
  if (lasting < kLittleInFiles && total < std::max(tolerance, kLittleInFiles)) {
    for (auto& [id, file] : files_) file.size = 0;
    return;
  }
  for (const pid_t pid : processes) add_mapped_by(pid);
  // One that was unmapped meanwhile may have been deleted too.
  read_sizes();
}

void RamFiles::take_reports(BudgetHeader& header) {
  for (NewFile& report : header.new_files) {
    if (report.stage != NewFile::Stage::kReady) continue;
    files_.insert_or_assign(Id{report.device, report.inode},
                            File{report.owner, report.folder.data(),
                                 Message("/proc/%d/fd/%d", report.pid, report.descriptor).c_str()});
    report.stage = NewFile::Stage::kVacant;
  }
}

// By inode, since a file is often renamed once it is complete.
Bytes RamFiles::read_sizes() {
  std::set<std::string> folders;
  std::set<ino_t> inodes;
  for (const auto& [id, file] : files_) folders.insert(file.folder), inodes.insert(id.second);
  std::map<Id, Bytes> sizes;
  const auto look_at = [&](int folder, const char* name) {
    if (struct stat file; fstatat(folder, name, &file, 0) == 0) {
      sizes[{file.st_dev, file.st_ino}] = Bytes{512} * file.st_blocks;
    }
  };
  for (const std::string& folder : folders) {
    const std::unique_ptr<DIR, int (*)(DIR*)> listing(opendir(folder.c_str()), closedir);
    while (const dirent* entry = listing ? readdir(listing.get()) : nullptr) {
      if (inodes.contains(entry->d_ino)) look_at(dirfd(listing.get()), entry->d_name);
    }
  }
  Bytes total = 0;
  for (auto each = files_.begin(); each != files_.end();) {
    auto& [id, file] = *each;
    if (!sizes.contains(id)) look_at(AT_FDCWD, file.link.c_str());
    const auto found = sizes.find(id);
    if (found != sizes.end()) total += file.size = std::min(file.size, found->second);
    each = found == sizes.end() ? files_.erase(each) : std::next(each);
  }
  return total;
}

void RamFiles::add_mapped_by(pid_t pid) {
  const Bytes shared = read_memory_status(Message("/proc/%d/status", pid).c_str()).shared;
  if (shared < kMiB) return;
  auto current = files_.end();
  const bool is_readable =
      for_each_line(Message("/proc/%d/smaps", pid).c_str(), [&](std::string_view line) {
        if (const auto share = number_after("Pss:", line)) {
          if (current != files_.end()) current->second.mapped += *share * kKiB;
        } else if (!line.empty() && !std::isupper(line.front())) {
          const auto id = file_of_mapping(line);
          current = id ? files_.find(*id) : files_.end();
        }
      });
  // Better too little than the same pages twice.
  if (!is_readable) {
    for (auto& [id, file] : files_) file.mapped += shared;
  }
}

void RamFiles::publish(BudgetTable& budget) const {
  std::map<std::uint64_t, Bytes> unmapped;
  for (const BudgetSlot& slot : budget.slots()) {
    if (const std::uint64_t owner = slot.owner) unmapped[owner] = 0;
  }
  std::map<std::string_view, Bytes> by_folder{{"", 0}};
  Bytes total = 0;
  for (const auto& [id, file] : files_) {
    const std::uint64_t owner =
        unmapped.contains(file.owner) ? file.owner : budget.own().owner.load();
    unmapped[owner] += excess(file.size, file.mapped);
    by_folder[file.folder] += file.size;
    total += file.size;
  }
  for (BudgetSlot& slot : budget.slots()) slot.unmapped = unmapped[slot.owner];
  budget.header().in_ram_files = total;
  budget.header().ram_folder.set(
      std::ranges::max_element(by_folder, {}, [](const auto& each) { return each.second; })->first);
}

}  // namespace oversub::host
