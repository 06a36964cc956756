#include "host/libraries/new_files.h"

#include <fcntl.h>
#include <linux/magic.h>
#include <sys/stat.h>
#include <sys/sysmacros.h>
#include <sys/vfs.h>

#include <cerrno>
#include <cstdio>
#include <utility>
#include <vector>

#include "base/loaded_library.h"
#include "budget/budget_table.h"
#include "host/interpose.h"

namespace oversub::host {
namespace {

constinit std::atomic<dev_t> g_last_device_not_in_ram{0};

// On a network filesystem statfs asks the server, hence the two shortcuts.
bool is_in_ram(int descriptor, dev_t device) {
  if (major(device) != 0 || device == g_last_device_not_in_ram) return false;
  struct statfs filesystem;
  if (fstatfs(descriptor, &filesystem) != 0) return false;
  if (filesystem.f_type == TMPFS_MAGIC) return true;
  g_last_device_not_in_ram = device;
  return false;
}

void find_folder(int descriptor, std::span<char> folder) {
  char link[48];
  std::snprintf(link, sizeof link, "/proc/thread-self/fd/%d", descriptor);
  const ssize_t length = std::max<ssize_t>(readlink(link, folder.data(), folder.size()), 0);
  const std::size_t slash = std::string_view(folder.data(), length).rfind('/');
  folder[slash == std::string_view::npos ? 0 : slash] = '\0';
}

// One that has bytes already is someone else's memory, or has been reported before.
void report_if_new(int descriptor) {
  BudgetTable* budget = shared_budget();
  struct stat file;
  if (!budget || fstat(descriptor, &file) != 0 || !S_ISREG(file.st_mode) || file.st_size != 0 ||
      !is_in_ram(descriptor, file.st_dev)) {
    return;
  }
  auto& reports = budget->header().new_files;
  for (NewFile& report : reports) {
    auto vacant = NewFile::Stage::kVacant;
    if (!report.stage.compare_exchange_strong(vacant, NewFile::Stage::kWriting)) continue;
    report.pid = getpid();
    report.descriptor = descriptor;
    report.owner = budget->own().owner;
    report.device = file.st_dev;
    report.inode = file.st_ino;
    find_folder(descriptor, report.folder);
    report.stage = NewFile::Stage::kReady;
    budget->header().has_ram_files = true;
    if (&report == &reports[reports.size() / 4]) {
      ++budget->header().wakeups_for_new_files;
      budget->header().scan.notify();
    }
    return;
  }
}

// The pager has charged the driver's memory already.
bool is_gpu_driver(const void* caller) {
  bool is_driver = false;
  LoadedLibrary::for_each([&](const LoadedLibrary& library) {
    is_driver |= library.offset_of(caller) && library.file_name().starts_with("libcuda.");
  });
  return is_driver;
}

// How to tell that a call may have created a file.
enum class Creates { kAlways, kBySecondFlags, kByThirdFlags, kByStreamMode, kUnlessForDriver };

constexpr std::pair<const char*, Creates> kCreators[] = {
    {"open", Creates::kBySecondFlags},     {"open64", Creates::kBySecondFlags},
    {"openat", Creates::kByThirdFlags},    {"openat64", Creates::kByThirdFlags},
    {"fopen", Creates::kByStreamMode},     {"fopen64", Creates::kByStreamMode},
    {"creat", Creates::kAlways},           {"creat64", Creates::kAlways},
    {"mkstemp", Creates::kAlways},         {"mkstemp64", Creates::kAlways},
    {"mkostemp", Creates::kAlways},        {"mkostemp64", Creates::kAlways},
    {"shm_open", Creates::kBySecondFlags}, {"memfd_create", Creates::kUnlessForDriver}};

// None has more than four arguments, or any but integers and pointers.
using Creator = long(long, long, long, long);
constinit Creator* g_creators[std::size(kCreators)];

bool may_create(long flags) { return (flags & O_CREAT) || (flags & O_TMPFILE) == O_TMPFILE; }

template <std::size_t kIndex>
long on_creator(long a, long b, long c, long d) {
  constexpr Creates kWhen = kCreators[kIndex].second;
  const long result = g_creators[kIndex](a, b, c, d);
  const int error = errno;
  if constexpr (kWhen == Creates::kByStreamMode) {
    if (result && *reinterpret_cast<const char*>(b) != 'r') {
      report_if_new(fileno(reinterpret_cast<FILE*>(result)));
    }
  } else if (const int descriptor = result; descriptor >= 0) {
    if (kWhen == Creates::kAlways || (kWhen == Creates::kBySecondFlags && may_create(b)) ||
        (kWhen == Creates::kByThirdFlags && may_create(c)) ||
        (kWhen == Creates::kUnlessForDriver && !is_gpu_driver(__builtin_return_address(0)))) {
      report_if_new(descriptor);
    }
  }
  errno = error;
  return result;
}

}  // namespace

void interpose_file_creation() {
  std::vector<Interposition> functions;
  [&]<std::size_t... kIndex>(std::index_sequence<kIndex...>) {
    (functions.emplace_back(kCreators[kIndex].first, on_creator<kIndex>, g_creators[kIndex]), ...);
  }(std::make_index_sequence<std::size(kCreators)>());
  interpose(functions);
}

}  // namespace oversub::host
