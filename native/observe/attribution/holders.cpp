#include "observe/attribution/holders.h"

#include <algorithm>

#include "budget/ledger.h"
#include "observe/attribution/breakdown.h"
#include "observe/attribution/host_registry.h"

namespace oversub::attribution {
namespace {

constexpr std::size_t kHoldersInAnError = 5;

std::string describe_caches(int device) {
  Bytes whole = 0, split = 0;
  for (const Holding& each : holdings()) {
    if (each.pool == Pool::kNone || (device >= 0 && each.device != device)) continue;
    (each.live == 0 ? whole : split) += each.size - each.live;
  }
  std::string text;
  if (whole >= 2 * kMiB) {
    text += "\nPools cache " + format_bytes(whole) +
            " that no array uses, and one pool cannot take from another: call " +
            "torch.cuda.empty_cache() or cupy.get_default_memory_pool().free_all_blocks().";
  }
  if (split >= 2 * kMiB) {
    text += "\nFragmentation holds " + format_bytes(split) +
            ": it is free inside pool segments, between live arrays. Allocate long-lived arrays " +
            "first, or reuse sizes.";
  }
  return text;
}

}  // namespace

std::vector<Holder> largest_holders(std::size_t count, std::optional<int> device) {
  std::deque<Holder> all = gpu_holders();
  std::ranges::move(host_holders(), std::back_inserter(all));
  if (device) {
    std::erase_if(all, [&](const Holder& each) {
      return each.device < 0 || (*device >= 0 && each.device != *device);
    });
  }
  std::vector<Holder> largest(std::min(count, all.size()));
  std::ranges::partial_sort_copy(all, largest, std::greater(), &Holder::size, &Holder::size);
  return largest;
}

std::string as_lines(const std::vector<Holder>& holders) {
  const bool several_gpus =
      std::ranges::any_of(holders, [](const Holder& each) { return each.device > 0; });
  std::string text;
  for (const Holder& each : holders) {
    const std::string gpu =
        several_gpus && each.device >= 0 ? " on GPU " + std::to_string(each.device) : "";
    text += Message("\n%12s  %s (%lu)%s, at %s", format_bytes(each.size).c_str(), each.what.c_str(),
                    each.count, gpu.c_str(), each.site->label.c_str());
  }
  return text;
}

std::string describe_gpu_holders(int device) {
  const std::vector<Holder> holders = largest_holders(kHoldersInAnError, device);
  return (holders.empty() ? "" : "\nThe largest holders of GPU memory:") + as_lines(holders) +
         describe_caches(device);
}

}  // namespace oversub::attribution
