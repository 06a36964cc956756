#include "gpu/pager/table_search.h"

#include "gpu/pager/unpaged_memory.h"

namespace oversub {
namespace {

// The CPU may have to read unpaged memory, so a large block is read only where it is named.
constexpr Bytes kLargestReadWhole = 2 * kMiB;
// How long a launch waits to learn whether it is about to read a table's targets over the bus.
constexpr Duration kWaitForBuilder = 50ms;
// A table is used soon after it is built.
constexpr std::uint64_t kCallsUntilUse = 16;

bool overlaps_any(std::span<const Extent> ranges, Extent extent) {
  return std::ranges::any_of(ranges, [&](Extent range) { return range.overlaps(extent); });
}

}  // namespace

// One reading of the places in the log.
struct TableSearch::Scan {
  std::vector<Scanner::Range> paged, unpaged;
  std::vector<Extent> settled;  // Read whole, with no work left that could change them.
  std::vector<Extent> gone;     // Freed, perhaps with work still queued that reads them.
  std::vector<StoredPointer> found;
};

void TableSearch::open(Lease& lease) {
  lease.open = true;
  open_leases_.push_back(&lease);
}

void TableSearch::close(Lease& lease, std::optional<Fence> fence) {
  lease.open = false;
  std::erase(open_leases_, &lease);
  if (fence) log_writes(lease, *fence);
}

void TableSearch::log_writes(const Lease& lease, Fence fence) {
  FenceSet users;
  users.add(fence);
  bool several = false;
  for (const Place& place : lease.places) {
    several |= place.address != lease.places.front().address;
    if (!place.is_paged || chunks_.table.covers(place.address))
      log_.add(place, users, scans_begun_);
  }
  if (!several) return;
  for (const Want& want : lease.wants) want.chunk->awaits_scan = Chunk::kLaterScan;
  if (!lease.leaves_on_host || builders_.contains(lease.kernel)) return;
  std::erase_if(suspects_, [&](const Suspect& each) { return each.kernel == lease.kernel; });
  Suspect& suspect = suspects_.emplace_back(lease.kernel, fence, chunks_.calls);
  for (const Place& place : lease.places) {
    if (place.block.size <= kLargestReadWhole) suspect.blocks.push_back(place.block);
  }
}

void TableSearch::log_everything(const FenceSet& work) {
  chunks_.table.for_each_allocation([&](Allocation& allocation) {
    const Extent whole{allocation.base, allocation.size};
    log_.add({whole.address, whole, whole, true, false, true}, work, scans_begun_);
  });
  for (const auto& block : UnpagedMemory::instance().all()) {
    const Extent whole = block.extent;
    log_.add({whole.address, whole, whole, false, block.on_host, true}, work, scans_begun_);
  }
}

// A kernel that builds a table touches none of what it names, which is therefore left on the host.
// The kernel that is given the table would read it over the bus, perhaps a thousand times. So each
// kernel that leaves an operand there is found out once, when its output is next named.
void TableSearch::examine_suspects(const Lease& lease) {
  const auto found = std::ranges::find_if(suspects_, [&](const Suspect& suspect) {
    return suspect.kernel != lease.kernel && std::ranges::any_of(lease.places, [&](auto& place) {
             return overlaps_any(suspect.blocks, place.block);
           });
  });
  if (found == suspects_.end()) return;
  const Suspect suspect = std::move(*found);
  suspects_.erase(found);

  const OwnCalls own;
  const InContext current(tiers_.gpu.context());
  for (const Instant start = Clock::now(); !suspect.fence.passed() || is_scanning();) {
    if (since(start) > kWaitForBuilder || monitor_.stopping) return;
    monitor_.changed.wait_for(50us);
    poll_fences_();
  }
  if (!scan().empty()) return;
  builders_[suspect.kernel] = std::ranges::any_of(
      suspect.blocks, [](Extent block) { return BuiltTables::instance().has_table_in(block); });
}

bool TableSearch::has_fresh_suspect() const {
  return !suspects_.empty() && chunks_.calls < suspects_.back().call + kCallsUntilUse;
}

bool TableSearch::builds_tables(const void* kernel) const {
  const auto known = builders_.find(kernel);
  return known != builders_.end() && known->second;
}

bool TableSearch::clear(Move& move) {
  Chunk& chunk = *move.chunk;
  while (true) {
    monitor_.catch_up();
    const bool drops = move.action == Action::kDrop;
    // Its block may even have been used and freed again, and then has new calls of grace.
    const bool is_dead = chunk.is_dead_by(chunks_.calls);
    // A call has come through the backlog, or a table has turned up whose work is still to finish.
    move.cancelled =
        (chunk.mapped && (chunk.pins > 0 || !chunk.fences.passed())) || (drops && !is_dead);
    if (move.cancelled) break;
    if (drops || chunk.owner->freed) chunk.awaits_scan = 0;
    if (is_scanning() && (is_exposed(chunk) || is_being_read(chunk))) {
      scan_ended_.wait();
    } else if (!is_exposed(chunk)) {
      return true;
    } else if (!(move.error = scan()).empty()) {
      break;
    }
  }
  move.mapped = chunk.mapped;
  return false;
}

// Gives the error, if the driver fails.
std::string TableSearch::scan() {
  BuiltTables& tables = BuiltTables::instance();
  const std::uint64_t number = ++scans_begun_;
  const std::uint64_t version = tables.version();
  const FenceSet earlier_work = tiers_.fences.everything_issued();
  monitor_.catch_up();  // The log must have what is among that work.
  const std::vector<Extent> sought = begin_scan();

  std::string error;
  Scan first, second;
  try {
    log_.for_each([&](WriteLog::Entry& entry) {
      entry.finished = entry.users.passed();
      add_to_scan(first, entry);
    });
    read(first, sought);
    // Launches that came meanwhile may have moved a pointer on before it was read. Behind earlier
    // work, they have not run yet.
    monitor_.catch_up();
    bool has_news = false;
    log_.for_each([&](WriteLog::Entry& entry) { has_news |= entry.added_in == number; });
    if (has_news) poll_fences_();
    if (has_news && earlier_work.passed()) {
      log_.for_each([&](WriteLog::Entry& entry) {
        if (entry.added_in == number) add_to_scan(second, entry);
      });
      read(second, sought);
    }
  } catch (const std::exception& failure) {
    error = failure.what();
  }

  std::vector<Extent> grown;
  if (error.empty()) {
    first.found.insert(first.found.end(), second.found.begin(), second.found.end());
    tables.prune(first.settled, sought, first.found, version);
    grown = tables.add(first.found);
    found_table_ = !grown.empty();
    grown.insert(grown.end(), first.gone.begin(), first.gone.end());
  }
  monitor_.catch_up();  // Later calls will see the new tables themselves.
  const bool awaits_users = !grown.empty() && await_users_of(grown);
  if (!error.empty() || found_table_ || awaits_users) {
    chunks_.table.for_each_chunk([&](Chunk& chunk) {
      if (is_exposed(chunk)) chunk.awaits_scan = Chunk::kLaterScan;
    });
  } else {
    log_.forget_finished();
  }
  scans_ended_ = number;
  scan_ended_.notify_all();
  return error;
}

// Gives the allocations that a new pointer could lead to.
std::vector<Extent> TableSearch::begin_scan() {
  std::vector<Extent> sought;
  chunks_.table.for_each_allocation([&](Allocation& allocation) {
    bool exposed = false;
    for (Chunk& chunk : allocation.chunks) {
      if (!is_exposed(chunk)) continue;
      exposed = true;
      if (chunk.pins == 0 && chunk.fences.passed()) chunk.awaits_scan = scans_begun_;
    }
    if (exposed) sought.push_back({allocation.base, allocation.size});
  });
  // One table may lead to another.
  for (const auto& block : UnpagedMemory::instance().all()) sought.push_back(block.extent);
  std::ranges::sort(sought);
  return sought;
}

void TableSearch::add_to_scan(Scan& scan, WriteLog::Entry& entry) {
  const Place& place = entry.place;
  const bool is_table = BuiltTables::instance().has_table_in(place.block);
  // Where there is a new table, there may be copies of it, whatever kernel made them.
  const bool whole = is_table || found_table_ || (entry.whole_after && entry.whole_after->passed());
  const Extent window = entry.window();
  if (!place.is_paged) {
    const bool cheap = place.block.size <= kLargestReadWhole;
    const Extent range = is_table || (whole && cheap) ? place.block : window;
    scan.unpaged.push_back({range, place.allocation});
    if (entry.finished) scan.settled.push_back(range);
    return;
  }

  const Extent range = whole ? place.block : window;
  if (chunks_.table.extent_of(range.address) != place.allocation)
    return scan.gone.push_back(place.block);
  bool complete = entry.finished;
  for (Chunk& chunk : chunks_.of(range)) {
    // Reading all of an operand over the bus would cost as much as the launch did.
    const bool cheap = is_table || chunk.home == Tier::kDevice;
    const Extent part = overlap(cheap ? range : window, {chunk.address, chunk.size});
    // The move of an exposed chunk waits for a scan. Any other was scanned before its move.
    const bool readable = chunk.mapped && (!chunk.moving || is_exposed(chunk));
    complete &= readable;
    if (!readable || part.size == 0) continue;
    chunk.read_by_scan = scans_begun_;
    scan.paged.push_back({part, place.allocation});
  }
  if (complete && is_table) scan.settled.push_back(range);
}

void TableSearch::read(Scan& scan, std::span<const Extent> sought) {
  monitor_.unlocked([&] {
    // Entries for one block overlap.
    for (std::vector<Scanner::Range>* ranges : {&scan.paged, &scan.unpaged}) {
      std::ranges::sort(*ranges, {}, &Scanner::Range::extent);
      CUdeviceptr covered = 0;
      for (Scanner::Range& range : *ranges) {
        const CUdeviceptr start = std::max(range.extent.address, covered);
        covered = std::max(start, range.extent.end());
        range.extent = {start, covered - start};
      }
    }
    scanner_.seek(sought);
    const std::vector<Extent> gone = scanner_.scan(scan.paged, scan.unpaged, scan.found);
    scan.gone.insert(scan.gone.end(), gone.begin(), gone.end());
  });
}

// Calls that were given these blocks did not name what they point to, so nothing that it could be
// moves before they have finished. False if they have.
bool TableSearch::await_users_of(std::span<const Extent> blocks) {
  FenceSet users;
  log_.for_each([&](const WriteLog::Entry& entry) {
    if (overlaps_any(blocks, entry.place.block)) users.add(entry.users);
  });
  std::vector<Lease*> in_driver;
  for (Lease* lease : open_leases_) {
    const auto is_among = [&](const Place& place) { return overlaps_any(blocks, place.block); };
    if (std::ranges::any_of(lease->places, is_among)) in_driver.push_back(lease);
  }
  if (users.passed() && in_driver.empty()) return false;
  chunks_.table.for_each_chunk([&](Chunk& chunk) {
    if (!is_exposed(chunk)) return;
    chunk.fences.add(users);
    for (Lease* lease : in_driver) {
      ++chunk.pins;
      lease->wants.push_back({&chunk, false, true, Tier::kHost});
    }
  });
  return true;
}

}  // namespace oversub
