#include "observe/attribution/host_registry.h"

#include <algorithm>
#include <array>

#include "observe/attribution/guarded.h"
#include "observe/attribution/holders.h"
#include "observe/attribution/traced.h"

namespace oversub::attribution {
namespace {

// The lock's holder may be paused, and our own threads must not wait for that.
constexpr Duration kPatienceForLock = 20ms;

struct HostRegistry {
  // A line, and the library that pinned the memory, or "" for an array.
  using Owner = std::pair<const Site*, std::string_view>;
  struct Total {
    const Site* site;
    Bytes size = 0;
    std::uint64_t count = 0;
  };
  struct Entry {
    Bytes size;
    Owner owner;
    CUcontext context;
    Traced traced;
  };

  Traced remove(const void* start) {
    if (const auto sample = samples.extract(start)) return sample.mapped();
    const auto found = entries.extract(start);
    if (!found) return {};
    const Entry& entry = found.mapped();
    Total& total = totals.at(entry.owner);
    total.size -= entry.size;
    if (--total.count == 0) totals.erase(entry.owner);
    return entry.traced;
  }

  std::map<const void*, Entry> entries;
  std::map<const void*, Traced> samples;
  std::map<Owner, Total> totals;  // Kept as we go, so that reading them needs no heap.
};

void add_host(const void* start, Bytes size, const Site* site, std::string_view library,
              CUcontext context) {
  const auto memory = library.empty() ? trace::Memory::kHost : trace::Memory::kPinned;
  const Traced traced({reinterpret_cast<std::uintptr_t>(start), size, 0, memory, trace::kNoDevice},
                      site);
  Traced replaced;
  {
    const Guarded<HostRegistry> host;
    replaced = host->remove(start);
    const HostRegistry::Owner owner{site->line, library};
    auto& total = host->totals.try_emplace(owner, HostRegistry::Total{site}).first->second;
    host->entries.emplace(start, HostRegistry::Entry{size, owner, context, traced});
    total.size += size;
    ++total.count;
  }
  replaced.end();
}

}  // namespace

void prepare_host_registry() { const Guarded<HostRegistry> made; }

void host_array_made(const void* start, Bytes size) noexcept try {
  if (size < kMiB && !trace::on()) return;
  const Exemption exemption;
  const Site* site = python_site();
  add_host(start, size, site ? site : unknown_site(), "", nullptr);
} catch (const std::bad_alloc&) {
  // It merely goes unlisted.
}

void small_blocks_sampled(const void* start, Bytes size, std::uint32_t blocks) noexcept try {
  if (!trace::on() || !has_python() || this_thread_is_exempt()) return;
  const Exemption exemption;
  const Site* site = python_site();
  const Traced traced({.size = size,
                       .memory = trace::Memory::kHost,
                       .device = trace::kNoDevice,
                       .stands_for = blocks},
                      site ? site : unknown_site());
  Traced replaced;
  if (const Guarded<HostRegistry> host; true) {
    replaced = host->remove(start);
    host->samples.emplace(start, traced);
  }
  replaced.end();
} catch (const std::bad_alloc&) {
  // It merely goes unlisted.
}

void host_array_gone(const void* start) noexcept {
  const Duration patience = this_thread_is_exempt() ? kPatienceForLock : Duration::max();
  const Exemption exemption;
  Traced ended;
  if (const Guarded<HostRegistry> host(patience); host) ended = host->remove(start);
  ended.end();
}

void add_pinned(const void* start, Bytes size, const Origin& origin, CUcontext context) {
  add_host(start, size, origin.site, origin.library, context);
}

void remove_pinned(const void* start) {
  const Traced ended = Guarded<HostRegistry>()->remove(start);
  ended.end();
}

void remove_pinned_of(CUcontext context) {
  std::deque<const void*> gone;
  for (const Guarded<HostRegistry> host; const auto& [start, entry] : host->entries) {
    if (entry.context == context) gone.push_back(start);
  }
  std::ranges::for_each(gone, remove_pinned);
}

std::map<std::string_view, Bytes> pinned_by_library() {
  std::map<std::string_view, Bytes> sizes;
  for (const Guarded<HostRegistry> host; const auto& [owner, total] : host->totals) {
    if (!owner.second.empty()) sizes[owner.second] += total.size;
  }
  return sizes;
}

std::deque<Holder> host_holders() {
  std::deque<Holder> holders;
  for (const Guarded<HostRegistry> host; const auto& [owner, total] : host->totals) {
    const std::string library(owner.second);
    holders.push_back({trace::kNoDevice,
                       library.empty() ? "host arrays" : "buffers pinned by " + library, total.site,
                       total.size, total.count});
  }
  return holders;
}

Message describe_host_array(const void* address) {
  // A slab may begin with a gap.
  constexpr Bytes kNear = 4 * kMiB;
  const auto* at = static_cast<const char*>(address);
  if (const Guarded<HostRegistry> host(kPatienceForLock); host) {
    auto found = host->entries.upper_bound(at);
    if (found != host->entries.begin()) {
      const auto& [start, entry] = *std::prev(found);
      if (static_cast<const char*>(start) + entry.size > at) --found;
    }
    if (found != host->entries.end() && found->first < at + kNear) {
      return Message("the %s array from %s", format_bytes(found->second.size).c_str(),
                     found->second.owner.first->label.c_str());
    }
  }
  return Message("arrays that are small or have since been freed");
}

Message describe_host_holders() {
  using Group = std::pair<HostRegistry::Owner, HostRegistry::Total>;
  std::array<Group, 3> largest{};
  if (const Guarded<HostRegistry> host(kPatienceForLock); host) {
    const auto size = [](const auto& group) { return group.second.size; };
    std::ranges::partial_sort_copy(host->totals, largest, std::greater(), size, size);
  }
  Message text("%s", largest[0].second.size ? "\nThe largest holders of host memory:" : "");
  for (const auto& [owner, total] : largest) {
    if (total.size == 0) break;
    const std::string_view library = owner.second;
    text = Message("%s\n%12s  %s%.*s (%lu), at %s", text.c_str(), format_bytes(total.size).c_str(),
                   library.empty() ? "host arrays" : "buffers pinned by ",
                   static_cast<int>(library.size()), library.data(), total.count,
                   total.site->label.c_str());
  }
  return text;
}

}  // namespace oversub::attribution
