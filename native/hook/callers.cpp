#include "hook/callers.h"

#include <execinfo.h>
#include <link.h>

#include <algorithm>
#include <span>
#include <string_view>

namespace oversub {
namespace {

bool is_communication_library(std::string_view path) {
  static constexpr std::string_view kNames[] = {"libnccl", "libucp.",     "libuct",    "libucc",
                                                "libmpi",  "libopen-pal", "libnvshmem"};
  const std::string_view file = path.substr(path.rfind('/') + 1);
  return std::ranges::any_of(kNames, [&](std::string_view name) { return file.starts_with(name); });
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

}  // namespace oversub
