#include "host/arrays/filling.h"

#include <unistd.h>

#include "host/arrays/arrays.h"
#include "host/arrays/pages.h"

namespace oversub::host {

Bytes bytes_to_fill(char* start, Bytes size) {
  const Bytes before = reinterpret_cast<uintptr_t>(start) % getpagesize();
  const Arrays::Lock lock;
  Bytes total = Arrays::instance().bytes_in_files(start, size);
  Mappings().for_each_in(
      start - before, round_up(before + size, getpagesize()), [&](const Mapping& part) {
        if (part.kind != Mapping::Kind::kAnonymous || !(part.protection & PROT_WRITE)) return;
        total += part.size - resident_bytes(part.start, part.size);
      });
  return total;
}

bool claim_room_to_fill(char* start, Bytes size, std::optional<HostClaim>& claim) {
  const Bytes needed = size < kMiB ? 0 : bytes_to_fill(start, size);
  if (needed < kMiB) return true;
  // The room may have been made by moving this very range to a file.
  return claim.emplace(needed).is_granted() &&
         bytes_to_fill(start, size) < needed + needed / 16 + kMiB;
}

}  // namespace oversub::host
