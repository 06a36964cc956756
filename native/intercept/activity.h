#pragma once

#include <array>
#include <atomic>
#include <cstdint>

// Which driver calls the program is in, as the hook sees them. Lock-free.
namespace oversub::hook {

struct CallActivity {
  std::atomic<const char*> name;
  std::atomic<std::uint32_t> entered;
  std::atomic<std::uint32_t> left;
};

// By CUPTI's id.
inline constinit std::array<CallActivity, 1024> g_call_activity{};

// `name` must last as long as the process.
inline void enter_call(std::uint32_t id, const char* name) {
  CallActivity& call = g_call_activity[id % g_call_activity.size()];
  call.name.store(name, std::memory_order_relaxed);
  call.entered.fetch_add(1, std::memory_order_release);
}

inline void leave_call(std::uint32_t id) {
  g_call_activity[id % g_call_activity.size()].left.fetch_add(1, std::memory_order_release);
}

}  // namespace oversub::hook
