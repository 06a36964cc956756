#include "host/malloc/sampler.h"

#include <algorithm>
#include <array>
#include <optional>
#include <utility>

#include "base/loaded_library.h"
#include "base/observers.h"

namespace oversub::host {
namespace {

// A sample takes about a microsecond. A line that holds 100 MiB is then known to about 5%.
constexpr std::int64_t kStratum = 256 * kKiB;
// One sample of a smaller block would add thousands to its line's count, so it adds only bytes.
constexpr Bytes kSmallestCounted = 4 * kKiB;

OVERSUB_FAST_THREAD_LOCAL std::uint64_t t_random = 0;
OVERSUB_FAST_THREAD_LOCAL std::int64_t t_rest_of_stratum = 0;
constinit std::atomic<std::uint64_t> g_sampled_threads{0};

// They allocate under locks that recording a sample may need, as it can start a thread.
constinit std::array<std::optional<LoadedLibrary>, 3> g_system_libraries{};

std::int64_t gap_to_next_sample() {
  t_random = t_random * 6364136223846793005 + 1442695040888963407;  // Knuth's MMIX generator.
  const std::int64_t chosen = (t_random >> 32) * kStratum >> 32;
  return std::exchange(t_rest_of_stratum, kStratum - chosen) + chosen;
}

bool is_in_system_library(const void* code) {
  return std::ranges::any_of(g_system_libraries,
                             [&](const auto& each) { return each && each->offset_of(code); });
}

}  // namespace

void prepare_sampler() {
  constexpr std::array kNames{"ld-", "libc.so", "libpthread.so"};
  LoadedLibrary::for_each([&](const LoadedLibrary& library) {
    for (std::size_t index = 0; index < kNames.size(); ++index) {
      auto& known = g_system_libraries[index];
      if (!known && library.file_name().starts_with(kNames[index])) known = library;
    }
  });
}

Bytes weigh_sample(const Request& request) {
  if (t_random == 0) {
    t_random = ++g_sampled_threads * 0x9e3779b97f4a7c15;
    t_until_sample += gap_to_next_sample();
  }
  Bytes weight = 0;
  for (; t_until_sample < 0; t_until_sample += gap_to_next_sample()) weight += kStratum;
  return observers().is_tracing() && !is_in_system_library(request.caller) ? weight : 0;
}

std::uint32_t blocks_in_sample(Bytes weight, Bytes size) {
  // Rounded at random, or a line whose blocks are all alike would always be off the same way.
  return size < kSmallestCounted ? 0 : (weight + (t_random >> 16) % size) / size;
}

}  // namespace oversub::host
