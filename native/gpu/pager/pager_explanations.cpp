// What the user is told when memory runs out or thrashes: the limit, who holds it, and the cure.
#include <sys/resource.h>
#include <sys/statvfs.h>

#include <cctype>
#include <cmath>

#include "base/notice.h"
#include "base/observers.h"
#include "budget/limit_cause.h"
#include "gpu/pager/pager.h"

namespace oversub {
namespace {

// The host's room changes with the size of the process, which handling the error adds to.
constexpr Bytes kJitter = 2 * kGranule;

// "a, b, or c", as a sentence.
std::string either(std::vector<std::string> choices) {
  std::erase(choices, "");
  std::string text;
  for (std::string& choice : choices) {
    choice[0] = static_cast<char>(text.empty() ? std::toupper(choice[0]) : std::tolower(choice[0]));
    text += (text.empty() ? "" : &choice == &choices.back() ? ", or " : ", ") + choice;
  }
  return text;
}

// The largest that the file could become, whatever the budget says.
Bytes reach_of(const SpillFile& file) {
  struct statvfs disk;
  rlimit limit;
  if (statvfs(file.folder().c_str(), &disk) != 0 || getrlimit(RLIMIT_FSIZE, &limit) != 0) {
    return file.reserved();
  }
  return std::min<Bytes>(file.reserved() + Bytes{disk.f_bavail} * disk.f_frsize, limit.rlim_cur);
}

}  // namespace

std::string Pager::describe_tiers() const {
  const auto use = [](const Account& account) {
    return format_bytes(account.used()) + " of " + format_bytes(account.limit());
  };
  const Ledger& ledger = Ledger::instance();
  const Bytes kept = kept_on_device_ + kept_on_host_;
  const bool has_file = !spill_.folder().empty();
  const std::string others =
      is_at_device_budget_ ? "" : observers().describe_other_processes(gpu_.device());
  return format_bytes(allocated_) + " is allocated" +
         (kept > 0 ? ", " + format_bytes(kept) + " of it kept in place" : "") + "; GPU " +
         use(device_account_) + ", host " + use(ledger.host) + " (" +
         format_bytes(ledger.host.observed()) + " is the program's own" +
         (ledger.host.others() > 0 ? ", " + format_bytes(ledger.host.others()) + " other processes'"
                                   : "") +
         "), spill file " + (has_file ? use(ledger.spill) : "off") + ". The limits are " +
         (is_at_device_budget_ ? "--device-budget" : "the GPU's free memory") +
         (others.empty() ? "" : " (" + others + ")") + (has_file ? ", " : " and ") +
         host_limit_name() + (has_file ? std::string(" and ") + ledger.spill.cause() : "");
}

// Only what would raise a limit that is in force.
std::string Pager::cure_for(Lack lack) const {
  const std::string host = residence_.pool(Tier::kHost).is_held_to_ceiling()
                               ? "let the driver pin more RAM (see `oversub doctor`)"
                               : host_cure();
  if (lack == Lack::kHost) return either({host});
  if (lack == Lack::kAddresses) return "Free some arrays, or raise `ulimit -v`";
  const std::string device = is_at_device_budget_ ? "raise --device-budget"
                             : observers().describe_other_processes(gpu_.device()).empty()
                                 ? ""
                                 : "end the other processes on the GPU";
  if (lack == Lack::kMemory) return either({host, device});
  if (!options_.moves) return "Static placement uses no disk. " + either({host, device});
  return either({spill_.folder().empty() ? "give a --spill-dir on a local disk"
                 : lack == Lack::kSpill && is_at_spill_budget()
                     ? "raise --spill-budget"
                     : "give a --spill-dir with more space",
                 host, device});
}

// The tests of `reserve_room`, turned round. With kDisk, the file cannot grow.
Bytes Pager::largest_request(Lack lack) const {
  const Bytes disk = lack == Lack::kDisk
                         ? spill_.reserved()
                         : std::min(spill_.used() + spill_.room(), reach_of(spill_));
  const Bytes on_gpu = excess(capacity(Tier::kDevice), allocated_);
  Bytes most = table_.largest_room();
  if (lack == Lack::kHost) most = std::min(most, excess(capacity(Tier::kDevice), live_bytes()));
  if (!options_.allow_oversized) {
    most = std::min(most, std::max(excess(room_for_operands(), kJitter + chunk_size_),
                                   movable_capacity(Tier::kDevice)));
  }
  const auto fits = [&](Bytes granules) {
    const Bytes size = granules * kGranule;
    return size <= on_gpu || spill_needed(allocated_ + size + kJitter, &HostNeed::promised) <= disk;
  };
  Bytes low = 0;
  for (Bytes high = most / kGranule; low < high;) {
    const Bytes middle = (low + high + 1) / 2;
    fits(middle) ? low = middle : high = middle - 1;
  }
  return low * kGranule;
}

PagingError Pager::no_room(const std::string& problem, const std::string& cure) const {
  return {
      problem + ". " + describe_tiers() + ". " + cure + "." + observers().describe_gpu_holders(),
      CUDA_ERROR_OUT_OF_MEMORY};
}

PagingError Pager::cannot_allocate(Bytes size, Lack lack, const std::string& why) const {
  Bytes largest = largest_request(lack == Lack::kDisk ? Lack::kSpill : lack);
  if (largest >= size) largest = std::min(largest_request(Lack::kDisk), excess(size, kGranule));
  return no_room("cannot allocate " + format_bytes(size) + (why.empty() ? "" : ": " + why),
                 (largest > 0 ? "Up to " + format_at_most(largest) + " would fit. "
                              : "Nothing more would fit. ") +
                     cure_for(lack));
}

void Pager::watch_for_thrashing() {
  if (options_.torture) return;
  const Traffic& moved = residence_.traffic();
  const PagingTotals now{Clock::now(),
                         stalled_ + (demands_.empty() ? Duration{} : since(stalled_since_)),
                         forecaster_.now(), moved.to_device, moved.from_spill};
  const auto verdict =
      thrash_meter_.judge(now, live_bytes(), residence_.bytes_in(Tier::kSpill), patience());
  if (!verdict || !claim_thrash_warning()) return;

  const PagingTotals& then = verdict->since;
  const double span = seconds(now.at - then.at);
  const Bytes fetched =
      verdict->on_disk ? now.from_spill - then.from_spill : now.to_device - then.to_device;
  const Bytes room = capacity(Tier::kDevice) + (verdict->on_disk ? capacity(Tier::kHost) : 0);
  notice("the job is thrashing: it waited for " +
         std::to_string(std::lround(100 * seconds(now.stalled - then.stalled) / span)) +
         "% of the last " + std::to_string(std::lround(std::ceil(span))) + " s, fetching " +
         format_bytes(fetched) + (verdict->on_disk ? " from the disk" : " to the GPU") +
         (verdict->is_wasteful ? " to use about " + format_bytes(now.used - then.used) : "") +
         ". Its " + format_bytes(live_bytes()) + " of data needs " +
         format_bytes(excess(live_bytes(), room)) + " more " +
         (verdict->on_disk ? "memory" : "GPU memory") + ". " +
         either({verdict->on_disk ? host_cure() : "",
                 is_at_device_budget_ ? "raise --device-budget" : "",
                 "do more work on each array before turning to the next"}));
}

std::string Pager::cure_for_operation() const {
  return "Up to " + format_at_most(room_for_operands()) + " would fit. " + cure_for(Lack::kMemory) +
         "; or work on smaller pieces";
}

}  // namespace oversub
