#pragma once

#include <functional>
#include <memory>

#include "base/clock.h"
#include "gpu/tiers/host_locations.h"
#include "gpu/tiers/spill_file.h"

namespace oversub {

// What a pager has, and could use, of the host tier. All but the first three include `fixed`.
struct HostNeed {
  Bytes promised = 0;  // What its GPU has no room for, of all that it has allocated ...
  Bytes live = 0;      // ... and of that which is not lying in a pool.
  Bytes fixed = 0;     // Its spare frames, and chunks that are kept in host memory.
  Bytes least = 0;     // With what the spill file has no room for.
  Bytes urgent = 0;    // With what a waiting call must have there.
  Bytes wanted = 0;    // With all that is off the GPU.
  Bytes useful = 0;    // With copies of what is on it, which save writing that back.
  Bytes held = 0;
  Instant waiting_since{};
  bool active = false;  // The program has used this GPU lately.
};

// A pager's place among those of one process, which share the host tier and the spill file. None
// takes another's lock: each posts its need, and its own threads keep to the allowance that all the
// needs leave it. Thread-safe, and may be called under the pager's lock.
class HostTierShare {
 public:
  // `wake` is called when the allowance falls below what is held, until `leave`. It must not block.
  HostTierShare(const std::string& spill_dir, std::function<void()> wake);
  ~HostTierShare() { leave(); }
  HostTierShare(const HostTierShare&) = delete;
  HostTierShare& operator=(const HostTierShare&) = delete;
  void leave();

  SpillFile& spill();
  int pagers() const;
  // Returns this pager's allowance out of `capacity`. The allowances of all add up to it.
  Bytes post(const HostNeed& need, Bytes capacity);
  // The sum of one field over the other pagers.
  Bytes others(Bytes HostNeed::* field) const;
  // Whether another pager has yet to give up memory, which its unfinished work may be holding.
  bool is_owed_memory() const;

  // The driver would not pin a frame of this size, although the budget had room for it.
  void note_refusal(Bytes size);
  // The most that the process can pin, whatever the budget says.
  Bytes ceiling(const HostLocations& locations) const;

 private:
  struct HostTier;

  std::shared_ptr<HostTier> tier_;
  // Guarded by the tier's lock.
  std::function<void()> wake_;
  HostNeed need_;
  Bytes allowance_ = 0;
};

}  // namespace oversub
