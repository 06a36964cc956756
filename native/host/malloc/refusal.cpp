#include "host/malloc/refusal.h"

#include <malloc.h>

#include <string_view>

#include "base/loaded_library.h"
#include "base/message.h"
#include "budget/limit_cause.h"
#include "host/libraries/advice.h"
#include "host/malloc/malloc_hooks.h"
#include "host/watchdog/cells.h"
#include "host/watchdog/gauge.h"
#include "host/watchdog/watchdog.h"

namespace oversub::host {
namespace {

// A thread that asks for less is not the one that is growing.
constexpr std::size_t kBlamelessBytes = 256 * kKiB;
constexpr Bytes kLargestGrant = 32 * kMiB;

constinit std::atomic<bool> g_refusing{false};
constinit std::atomic<Bytes> g_granted{0};
constinit std::atomic<Clock::time_point> g_next_trim{};
[[gnu::tls_model("initial-exec")]] constinit thread_local std::size_t t_asked = 0;

// These turn a failed malloc into an abort, or into a GPU context that stays broken.
bool cannot_take_refusal(const void* caller) {
  bool is_fragile = false;
  LoadedLibrary::for_each([&](const LoadedLibrary& library) {
    if (!library.offset_of(caller)) return;
    for (auto name : {"/ld-", "/libc.so", "/libcuda", "/libcupti", "/libnv", "/libgomp"}) {
      is_fragile |= library.path().find(name) != std::string_view::npos;
    }
  });
  return is_fragile;
}

}  // namespace

void set_refusing(bool refusing) {
  g_refusing = refusing;
  hook_small_mallocs(refusing);
}

Bytes granted_after_refusal(const State& state) {
  if (state.used() <= state.limit) g_granted = 0;
  return g_granted;
}

void grant(Bytes room) {
  g_next_trim = Clock::time_point{};
  g_granted = read_state().own_held() + room;
  set_refusing(false);
}

bool is_refusing() { return g_refusing; }

bool admit_small(std::size_t size, const void* caller) {
  if (!g_refusing || (t_asked += size) < kBlamelessBytes || is_spared(size) ||
      cannot_take_refusal(caller))
    return true;
  t_asked = 0;
  trim_heap();
  const State state = read_state();
  set_refusing(false);
  if (state.used() <= state.limit || state.own_held() <= g_granted) return true;
  g_granted = state.own_held() + std::min(kLargestGrant, state.limit / 16);
  // Where a library holds most of it, the library's own cure follows.
  report_refusal(
      advise_on_libraries().explained > state.stuck() / 2
          ? Message("refusing memory: %s. %s", describe_use(state).c_str(), host_cure())
          : Message(
                "refusing memory: %s, mostly in blocks that cannot move to disk, such as Python "
                "objects. %s, or keep the data in arrays",
                describe_use(state).c_str(), host_cure()));
  return false;
}

void trim_heap() {
  const auto start = Clock::now();
  if (start < g_next_trim.load()) return;
  malloc_trim(0);
  // Beside its own time, it makes the program fault the same pages in again.
  g_next_trim = Clock::now() + std::max<Clock::duration>(100 * (Clock::now() - start),
                                                         std::chrono::milliseconds(250));
}

}  // namespace oversub::host
