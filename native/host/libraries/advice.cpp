#include "host/libraries/advice.h"

#include <algorithm>
#include <array>
#include <charconv>

#include "base/loaded_library.h"
#include "base/proc_file.h"
#include "budget/budget_table.h"
#include "host/libraries/mapping_table.h"
#include "host/libraries/new_files.h"
#include "host/watchdog/gauge.h"

namespace oversub::host {
namespace {

using LibraryName = decltype(BudgetSlot::library)::Copy;

struct LibraryUse {
  LibraryName name{};
  Bytes size = 0;
  int processes = 0;
};

// What malloc's own library maps is host arrays and small objects, whoever asked for them.
constinit std::uintptr_t g_malloc = 0;

// Not from the dynamic linker, whose lock a paused thread may hold.
LibraryName library_at(std::uintptr_t code) {
  LibraryName name{};
  for_each_line("/proc/thread-self/maps", [&](std::string_view line) {
    std::uintptr_t start = 0, end = 0;
    const char* dash = std::from_chars(line.begin(), line.end(), start, 16).ptr;
    if (dash != line.end()) std::from_chars(dash + 1, line.end(), end, 16);
    const std::size_t slash = line.rfind('/');
    if (start <= code && code < end && slash != line.npos && !(start <= g_malloc && g_malloc < end))
      line.substr(slash + 1).copy(name.data(), name.size() - 1);
  });
  return name;
}

// Adds `size` to the entry with this key, or to the first that is empty.
template <class Key, std::size_t kCount>
void tally(std::array<std::pair<Key, Bytes>, kCount>& totals, const Key& key, Bytes size) {
  const auto entry = std::ranges::find_if(
      totals, [&](const auto& each) { return each.first == key || each.second == 0; });
  if (entry != totals.end()) *entry = {key, entry->second + size};
}

LibraryUse largest_library_here() {
  std::array<std::pair<std::uintptr_t, Bytes>, 32> by_caller{};
  for_each_private_mapping(
      [&](std::uintptr_t caller, Bytes size) { tally(by_caller, caller, size); });
  std::array<std::pair<LibraryName, Bytes>, 8> by_name{};
  for (const auto& [caller, size] : by_caller) {
    if (size < 8 * kMiB) continue;
    if (const LibraryName name = library_at(caller); name[0]) tally(by_name, name, size);
  }
  const auto [name, size] = std::ranges::max(by_name, {}, &std::pair<LibraryName, Bytes>::second);
  return {name, size};
}

LibraryUse largest_library(const BudgetTable& budget) {
  const auto most = std::ranges::max_element(budget.slots(), {}, [](const BudgetSlot& slot) {
    return slot.owner != 0 ? slot.library_holds.load() : 0;
  });
  if (most == budget.slots().end()) return {};
  LibraryUse use{most->library.get()};
  for (const BudgetSlot& slot : budget.slots()) {
    const Bytes size = slot.library_holds;
    if (slot.owner == 0 || size == 0 || slot.library.get() != use.name) continue;
    use.size += size;
    ++use.processes;
  }
  return use;
}

Message cure_for(const LibraryUse& use, const State& state) {
  const std::string_view file = use.name.data();
  const Message amount = use.processes > 1 ? Message("%s in %d processes",
                                                     format_bytes(use.size).c_str(), use.processes)
                                           : Message("%s", format_bytes(use.size).c_str());
  const auto line = [&](const char* library, const char* cure) {
    return Message("%s holds %s in memory of its own, which cannot move to disk. %s", library,
                   amount.c_str(), cure);
  };
  if (file.find("duckdb") != file.npos) {
    // Its limit covers only its buffers, so half of the room is left for the rest.
    const Bytes share = excess(state.limit, excess(state.stuck(), use.size)) / 2 / use.processes;
    return line("DuckDB", Message("It spills by itself past its memory_limit, which by default is "
                                  "most of the machine: run SET memory_limit = '%luMB' first.",
                                  std::max<Bytes>(share / kMiB, 32))
                              .c_str());
  }
  if (file.find("polars") != file.npos) {
    return line("Polars",
                "Keep the query lazy, from scan_parquet() or a LazyFrame, and run it on the "
                "streaming engine: collect(engine=\"streaming\") for a small result, or "
                "sink_parquet() for a large one.");
  }
  if (file.starts_with("libarrow")) {
    return line("Arrow", "Its system pool can: set ARROW_DEFAULT_MEMORY_POOL=system.");
  }
  if (file.starts_with("mmap.")) {
    return line("Python's mmap module", "Map a file on a disk in place of -1.");
  }
  return line(use.name.data(), "Give it a limit of its own, or have it use malloc.");
}

Message cure_for_ram_files(const BudgetHeader& header) {
  const auto folder = header.ram_folder.get();
  const bool is_joblibs = std::strstr(folder.data(), "/joblib_memmapping_folder_");
  if (is_joblibs) {
    return Message(
        "joblib holds %s in copies for its workers, in %s, which is in RAM. Give temp_folder or "
        "JOBLIB_TEMP_FOLDER a folder on a disk.",
        format_bytes(header.in_ram_files).c_str(), folder.data());
  }
  return Message(
      "Shared memory holds %s, in files that the program made%s%s, and cannot move to disk. Delete "
      "them sooner, or share a file on a disk, as numpy.memmap does.",
      format_bytes(header.in_ram_files).c_str(), folder[0] ? " in " : "", folder.data());
}

}  // namespace

void watch_libraries() {
  LoadedLibrary::for_each([](const LoadedLibrary& library) {
    if (g_malloc || library.file_name().starts_with("liboversub")) return;
    g_malloc = reinterpret_cast<std::uintptr_t>(library.definition("malloc"));
  });
  interpose_mapping_calls();
  interpose_file_creation();
}

void publish_largest_library() {
  const LibraryUse use = largest_library_here();
  BudgetSlot& slot = shared_budget()->own();
  slot.library.set(use.name.data());
  slot.library_holds = use.size;
}

LibraryAdvice advise_on_libraries() {
  LibraryAdvice advice;
  const BudgetTable* budget = shared_budget();
  if (!budget) return advice;
  publish_largest_library();
  const LibraryUse use = largest_library(*budget);
  const State state = read_state();
  // To cure less than this would not help.
  const Bytes least = std::max(state.stuck(), state.limit) / 5;
  const auto add = [&](Bytes size, const Message& line) {
    advice = {Message("%s\n%s", advice.text.c_str(), line.c_str()), advice.explained + size};
  };
  if (use.size > least) add(use.size, cure_for(use, state));
  if (const Bytes size = budget->header().in_ram_files; size > least) {
    add(size, cure_for_ram_files(budget->header()));
  }
  return advice;
}

}  // namespace oversub::host
