#include "host/libraries/library_monitor.h"

#include "budget/budget_table.h"
#include "host/libraries/advice.h"
#include "host/libraries/mapping_table.h"
#include "host/libraries/ram_files.h"
#include "host/watchdog/gauge.h"

namespace oversub::host {
namespace {

Bytes file_pages_beside_arrays(const State& state) {
  return excess(state.file_pages, state.cached);
}

}  // namespace

void LibraryMonitor::follow(const State& state) {
  BudgetTable& budget = *shared_budget();
  if (ram_files_have_changed(budget, std::max(state.room() / 8, 4 * kMiB))) {
    budget.header().scan.notify();
  }
  keep_shared_copies_in_room(state);
  publish_if_short(state);
}

// Their cache is the kernel's to take back, like any file's. But while it is mapped it is in the
// RSS, by which schedulers judge a job, so each process maps only its part of the free room.
void LibraryMonitor::keep_shared_copies_in_room(const State& state) {
  const Bytes pages = file_pages_beside_arrays(state);
  if (!maps_shared_copies() || pages < other_file_pages_) return void(other_file_pages_ = pages);
  const Bytes part = excess(state.room(), pages / 2) / (2 + state.other_processes.busy);
  if (pages - other_file_pages_ <= std::max(part, 8 * kMiB)) return;
  release_shared_copies();
  other_file_pages_ = file_pages_beside_arrays(read_state());
}

// Another process may be the one that is refused, and has to explain.
void LibraryMonitor::publish_if_short(const State& state) {
  if (state.other_processes.members == 0) return;
  if (state.stuck() < state.limit / 4 * 3) return void(shared_budget()->own().library_holds = 0);
  const Instant start = Clock::now();
  if (start < next_publication_) return;
  publish_largest_library();
  next_publication_ = start + std::max<Duration>(50 * since(start), 20ms);
}

}  // namespace oversub::host
