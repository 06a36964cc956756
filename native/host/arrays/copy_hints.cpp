#include "host/arrays/copy_hints.h"

#include <sys/mman.h>

#include <array>
#include <atomic>
#include <cerrno>
#include <cstring>

#include "base/clock.h"
#include "host/arrays/read_size.h"
#include "host/interpose.h"

namespace oversub::host {
namespace {

// A shorter copy faults once or twice either way. A longer one will be taken for a pass.
constexpr std::size_t kShortestCopy = 2 * kPageSize;
constexpr std::size_t kLongestHint = kMiB;

constinit std::array<std::atomic<bool>, CopyHints::kPlaces> g_places{};
constinit std::atomic<bool> g_any{false};
constinit std::atomic<Duration::rep> g_time_in_hints{0};

std::size_t place_of(std::uintptr_t address) { return address / kHugePage % CopyHints::kPlaces; }

void hint(const void* start, std::size_t size) {
  const auto address = reinterpret_cast<std::uintptr_t>(start);
  if (!g_places[place_of(address)].load(std::memory_order_relaxed)) return;
  const int saved_errno = errno;
  const Instant began = Clock::now();
  madvise(reinterpret_cast<void*>(round_down(address, kPageSize)),
          address % kPageSize + std::min(size, kLongestHint), MADV_WILLNEED);
  g_time_in_hints += since(began).count();
  errno = saved_errno;
}

void* on_copy(void* target, const void* source, std::size_t size) {
  if (size >= kShortestCopy && g_any.load(std::memory_order_relaxed)) [[unlikely]] {
    hint(source, size);
    hint(target, size);
  }
  return std::memmove(target, source, size);
}

}  // namespace

void CopyHints::add(const char* start, Bytes size) {
  const auto first = reinterpret_cast<std::uintptr_t>(start);
  for (auto at = round_down(first, kHugePage); at < first + size; at += kHugePage) {
    places_.set(place_of(at));
  }
}

void CopyHints::put_in_force() const {
  static std::bitset<kPlaces> in_force;
  g_any = places_.any();
  if (places_ == in_force) return;
  for (std::size_t place = 0; place < kPlaces; ++place) {
    if (places_[place] != in_force[place]) g_places[place] = places_[place];
  }
  in_force = places_;
}

void withdraw_copy_hints() { g_any = false; }

Duration time_in_copy_hints() { return Duration(g_time_in_hints); }

void hook_copies_if_hinted() {
  static constinit Instant next;
  const Instant start = Clock::now();
  if (!g_any || start < next) return;
  void* const functions[] = {reinterpret_cast<void*>(&std::memcpy),
                             reinterpret_cast<void*>(&std::memmove)};
  redirect_bound_calls(functions, reinterpret_cast<void*>(&on_copy));
  next = Clock::now() + std::max<Duration>(200 * since(start), 100ms);
}

}  // namespace oversub::host
