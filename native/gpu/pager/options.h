#pragma once

#include <algorithm>
#include <optional>
#include <string>
#include <string_view>

#include "base/bytes.h"
#include "base/clock.h"

namespace oversub {

// So many bytes, or a share of the GPU's memory.
struct Amount {
  Bytes size = 0;
  double fraction = 0;

  Bytes of(Bytes total) const { return size + static_cast<Bytes>(fraction * total); }
};

enum class MemGetInfo { kReal, kBudget, kCapacity };
enum class Ipc { kPaged, kDriver };

// From the settings' values, which have been checked.
inline MemGetInfo mem_get_info_named(std::string_view name) {
  if (name == "budget") return MemGetInfo::kBudget;
  return name == "capacity" ? MemGetInfo::kCapacity : MemGetInfo::kReal;
}
inline Ipc ipc_named(std::string_view name) {
  return name == "driver" ? Ipc::kDriver : Ipc::kPaged;
}

// The settings that the pager acts on; oversub/config/settings.py describes them.
struct PagerOptions {
  std::optional<Amount> device_budget;
  std::optional<Amount> device_headroom;
  std::string spill_dir;
  std::optional<Bytes> chunk_size;
  bool moves = true;
  bool prefetch = true;
  bool torture = false;
  Duration stall_timeout = 120s;
  // An adapter tiles operations, so an allocation need not fit in memory all at once.
  bool allow_oversized = false;
  MemGetInfo mem_get_info = MemGetInfo::kReal;
  Ipc ipc = Ipc::kPaged;
  // `device_budget` is what managed memory leaves of it, whatever other processes have agreed on.
  bool beside_managed = false;

  // How long a wait goes on with no progress, before another way is tried.
  Duration patience() const { return stall_timeout / 12; }
};

}  // namespace oversub
