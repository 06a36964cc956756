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

struct GpuRosters {
  std::mutex mutex;
  std::map<std::string, GpuRoster*, std::less<>> by_uuid;
};

GpuRosters& gpu_rosters() {
  static GpuRosters& rosters = *new GpuRosters;
  return rosters;
}

GpuRoster* open_gpu_roster(std::string_view uuid) {
  const std::string& budget = budget_path();
  if (!budget.ends_with(".budget")) throw RosterError("has no folder to be in");
  std::string path = budget.substr(0, budget.rfind('/') + 1);
  for (const unsigned char byte : uuid) {
    for (const int digit : {byte / 16, byte % 16}) path += "0123456789abcdef"[digit];
  }
  auto* roster = new GpuRoster(path + ".gpu", Opening::kAfresh);
  if (!roster->take_seat([](GpuSeat&) {})) throw RosterError("is full");
  return roster;
}

bool anyone_can_give(const GpuRoster& roster) {
  bool can_give = false;
  roster.for_each_other([&](const GpuSeat& seat) {
    can_give |= seat.is_responsive(Clock::now()) && seat.held > seat.fixed;
  });
  return can_give;
}

}  // namespace

GpuRoster* GpuRoster::of(std::string_view uuid) {
  if (budget_path().empty()) return nullptr;
  const std::lock_guard lock(gpu_rosters().mutex);
  const auto [entry, is_new] = gpu_rosters().by_uuid.emplace(uuid, nullptr);
  try {
    if (is_new) entry->second = open_gpu_roster(uuid);
  } catch (const RosterError& error) {
    notice(std::string("the device budget is for this process alone, because the file through ") +
           "which processes share the GPU " + error.what());
  }
  // With no lock, which a forked child might find taken for good.
  [[maybe_unused]] static const int registered = std::atexit([] {
    for (const auto& [_, roster] : gpu_rosters().by_uuid) {
      if (roster) roster->remove_if_last();
    }
  });
  return entry->second;
}

Bytes GpuRoster::wanted_for_contexts() const {
  Bytes wanted = 0;
  for (const GpuSeat& seat : seats()) wanted += seat.tenant != 0 ? seat.for_context.load() : 0;
  return wanted;
}

RoomForContext::RoomForContext(std::string_view uuid) : roster_(GpuRoster::of(uuid)) {
  if (!roster_) return;
  GpuHeader& header = roster_->header();
  roster_->own().for_context = std::min(kLargestContext, header.total / 4);
  ++header.changes;
  const Instant start = Clock::now();
  Instant progress_at = start;
  for (Bytes most = 0; since(progress_at) < kPatienceForGpu && since(start) < kLongestWaitForGpu;) {
    roster_->sweep(false);
    if (header.unused >= roster_->wanted_for_contexts() || !anyone_can_give(*roster_)) return;
    if (header.unused > most) most = header.unused, progress_at = Clock::now();
    std::this_thread::sleep_for(2ms);
  }
}

RoomForContext::~RoomForContext() {
  if (!roster_) return;
  // The context has taken it, and the last reading does not show that.
  GpuHeader& header = roster_->header();
  header.unused = excess(header.unused, roster_->own().for_context.exchange(0));
  ++header.changes;
}

}  // namespace oversub
