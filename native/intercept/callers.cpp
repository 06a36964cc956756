#include "intercept/callers.h"

#include <execinfo.h>
#include <link.h>

#include <algorithm>
#include <atomic>
#include <span>
#include <string_view>

namespace oversub {
namespace {

constexpr std::string_view kLaunchKernels[] = {"libnccl", "libnvshmem"};
constexpr std::string_view kAskAboutBuffers[] = {"libucp.", "libuct",      "libucc",
                                                 "libmpi",  "libopen-pal", "libfabric"};

bool is_one_of(std::span<const std::string_view> names, std::string_view path) {
  const std::string_view file = path.substr(path.rfind('/') + 1);
  return std::ranges::any_of(names, [&](std::string_view name) { return file.starts_with(name); });
}

bool is_communication_library(std::string_view path) {
  return is_one_of(kLaunchKernels, path) || is_one_of(kAskAboutBuffers, path);
}

int holds_a_frame(dl_phdr_info* library, std::size_t, void* data) {
  if (!is_communication_library(library->dlpi_name)) return 0;
  for (const auto& segment : std::span(library->dlpi_phdr, library->dlpi_phnum)) {
    const std::uintptr_t start = library->dlpi_addr + segment.p_vaddr;
    for (void* frame : *static_cast<std::span<void*>*>(data)) {
      const auto offset = reinterpret_cast<std::uintptr_t>(frame) - start;
      if (segment.p_type == PT_LOAD && offset < segment.p_memsz) return 1;
    }
  }
  return 0;
}

}  // namespace

bool called_from_communication_library() {
  // Enough to get through the hook, CUPTI, the driver and the runtime.
  void* buffer[24];
  std::span<void*> frames(buffer, backtrace(buffer, std::size(buffer)));
  return dl_iterate_phdr(holds_a_frame, &frames) != 0;
}

bool has_library_that_asks_about_buffers() {
  // The number of libraries that had ever been loaded when none of them was one.
  static std::atomic<unsigned long long> none_among{0};
  unsigned long long loaded = 0;
  enum { kGoOn, kFound, kNoneIsNew };
  const auto look = [](dl_phdr_info* library, std::size_t, void* count) -> int {
    *static_cast<unsigned long long*>(count) = library->dlpi_adds;
    if (library->dlpi_adds == none_among) return kNoneIsNew;
    return is_one_of(kAskAboutBuffers, library->dlpi_name) ? kFound : kGoOn;
  };
  static std::atomic<bool> found{false};
  if (found || dl_iterate_phdr(look, &loaded) == kFound) return found = true;
  none_among = loaded;
  return false;
}

}  // namespace oversub
