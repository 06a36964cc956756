#include "budget/gpu_table.h"

#include <cstdlib>
#include <map>
#include <mutex>
#include <thread>

#include "base/notice.h"
#include "budget/gpu_share.h"
#include "budget/members.h"

namespace oversub {
namespace {

// A bare context takes 0.52 GiB on an H200, and the first libraries take more.
constexpr Bytes kLargestContext = 768 * kMiB;
constexpr Duration kPatienceForGpu = 3s;
constexpr Duration kLongestWaitForGpu = 60s;

struct GpuTables {
  std::mutex mutex;
  std::map<std::string, GpuTable*, std::less<>> by_uuid;
};

GpuTables& gpu_tables() {
  static GpuTables& tables = *new GpuTables;
  return tables;
}

GpuTable* open_gpu_table(std::string_view uuid) {
  const std::string& budget = budget_path();
  if (!budget.ends_with(".budget")) throw ProcessTableError("has no folder to be in");
  std::string path = budget.substr(0, budget.rfind('/') + 1);
  for (const unsigned char byte : uuid) {
    for (const int digit : {byte / 16, byte % 16}) path += "0123456789abcdef"[digit];
  }
  auto* table = new GpuTable(path + ".gpu", Opening::kAfresh);
  if (!table->take_slot([](GpuSlot&) {})) throw ProcessTableError("is full");
  return table;
}

bool anyone_can_give(const GpuTable& table) {
  bool can_give = false;
  table.for_each_other([&](const GpuSlot& slot) {
    can_give |= slot.is_responsive(Clock::now()) && slot.held > slot.fixed;
  });
  return can_give;
}

}  // namespace

GpuTable* GpuTable::of(std::string_view uuid) {
  if (budget_path().empty()) return nullptr;
  const std::lock_guard lock(gpu_tables().mutex);
  const auto [entry, is_new] = gpu_tables().by_uuid.emplace(uuid, nullptr);
  try {
    if (is_new) entry->second = open_gpu_table(uuid);
  } catch (const ProcessTableError& error) {
    notice(std::string("the device budget is for this process alone, because the file through ") +
           "which processes share the GPU " + error.what());
  }
  // With no lock, which a forked child might find taken for good.
  [[maybe_unused]] static const int registered = std::atexit([] {
    for (const auto& [_, table] : gpu_tables().by_uuid) {
      if (table) table->remove_if_last();
    }
  });
  return entry->second;
}

Bytes GpuTable::wanted_for_contexts() const {
  Bytes wanted = 0;
  for (const GpuSlot& slot : slots()) wanted += slot.owner != 0 ? slot.for_context.load() : 0;
  return wanted;
}

RoomForContext::RoomForContext(std::string_view uuid) : table_(GpuTable::of(uuid)) {
  if (!table_) return;
  GpuHeader& header = table_->header();
  table_->own().for_context = std::min(kLargestContext, header.total / 4);
  ++header.changes;
  const Instant start = Clock::now();
  Instant progress_at = start;
  for (Bytes most = 0; since(progress_at) < kPatienceForGpu && since(start) < kLongestWaitForGpu;) {
    table_->sweep(false);
    if (header.unused >= table_->wanted_for_contexts() || !anyone_can_give(*table_)) return;
    if (header.unused > most) most = header.unused, progress_at = Clock::now();
    std::this_thread::sleep_for(2ms);
  }
}

RoomForContext::~RoomForContext() {
  if (!table_) return;
  // The context has taken it, and the last reading does not show that.
  GpuHeader& header = table_->header();
  header.unused = excess(header.unused, table_->own().for_context.exchange(0));
  ++header.changes;
}

}  // namespace oversub
