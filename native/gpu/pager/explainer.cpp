#include "gpu/pager/explainer.h"

#include <sys/statvfs.h>

#include <cctype>
#include <cmath>

#include "base/notice.h"
#include "base/observers.h"
#include "base/soft_limit.h"
#include "budget/limit_cause.h"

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
  if (statvfs(file.folder().c_str(), &disk) != 0) return file.reserved();
  return std::min<Bytes>(file.reserved() + Bytes{disk.f_bavail} * disk.f_frsize,
                         soft_limit(RLIMIT_FSIZE));
}

}  // namespace

std::string Explainer::describe_tiers() const {
  const auto use = [](const Account& account) {
    return format_bytes(account.used()) + " of " + format_bytes(account.limit());
  };
  const Ledger& ledger = Ledger::instance();
  const Bytes kept = chunks_.kept_on_device + chunks_.kept_on_host;
  const bool has_file = !tiers_.spill.folder().empty();
  const std::string others = limits_.is_at_device_budget()
                                 ? ""
                                 : observers().describe_other_processes(tiers_.gpu.device());
  return format_bytes(chunks_.allocated) + " is allocated" +
         (kept > 0 ? ", " + format_bytes(kept) + " of it kept in place" : "") + "; GPU " +
         use(tiers_.device_account) + ", host " + use(ledger.host) + " (" +
         format_bytes(ledger.host.observed()) + " is the program's own" +
         (ledger.host.others() > 0 ? ", " + format_bytes(ledger.host.others()) + " other processes'"
                                   : "") +
         "), spill file " + (has_file ? use(ledger.spill) : "off") + ". The limits are " +
         (limits_.is_at_device_budget() ? "--device-budget" : "the GPU's free memory") +
         (others.empty() ? "" : " (" + others + ")") + (has_file ? ", " : " and ") +
         host_limit_name() + (has_file ? std::string(" and ") + ledger.spill.cause() : "");
}

std::string Explainer::operand_memory() const {
  return tiers_.gpu.maps_host() ? "GPU and host memory together" : "GPU memory";
}

// Only what would raise a limit that is in force.
std::string Explainer::cure_for(Lack lack) const {
  const std::string host = chunks_.residence.pool(Tier::kHost).is_held_to_ceiling()
                               ? "let the driver pin more RAM (see `oversub doctor`)"
                               : host_cure();
  if (lack == Lack::kHost) return either({host});
  if (lack == Lack::kAddresses) return "Free some arrays, or raise `ulimit -v`";
  const std::string device = limits_.is_at_device_budget() ? "raise --device-budget"
                             : observers().describe_other_processes(tiers_.gpu.device()).empty()
                                 ? ""
                                 : "end the other processes on the GPU";
  if (!tiers_.gpu.maps_host() && (lack == Lack::kMemory || !options_.moves)) {
    return either({device, "let kernels use host memory (see `oversub doctor`)"});
  }
  if (lack == Lack::kMemory) return either({host, device});
  if (!options_.moves) return "Static placement uses no disk. " + either({host, device});
  return either({tiers_.spill.folder().empty() ? "give a --spill-dir on a local disk"
                 : lack == Lack::kSpill && is_at_spill_budget()
                     ? "raise --spill-budget"
                     : "give a --spill-dir with more space",
                 host, device});
}

// The tests of `Allocator::reserve_room`, turned round. With kDisk, the file cannot grow.
Bytes Explainer::largest_request(Lack lack) const {
  const Bytes disk = lack == Lack::kDisk ? tiers_.spill.reserved()
                                         : std::min(tiers_.spill.used() + tiers_.spill.room(),
                                                    reach_of(tiers_.spill));
  const Bytes on_gpu = excess(limits_.capacity(Tier::kDevice), chunks_.allocated);
  Bytes most = chunks_.table.largest_room();
  if (lack == Lack::kHost)
    most = std::min(most, excess(limits_.capacity(Tier::kDevice), chunks_.live()));
  if (!options_.allow_oversized) {
    most =
        std::min(most, std::max(excess(limits_.operand_capacity(), kJitter + limits_.chunk_size()),
                                limits_.movable_capacity(Tier::kDevice)));
  }
  const auto fits = [&](Bytes granules) {
    const Bytes size = granules * kGranule;
    return size <= on_gpu ||
           limits_.spill_needed(chunks_.allocated + size + kJitter, &HostNeed::promised) <= disk;
  };
  Bytes low = 0;
  for (Bytes high = most / kGranule; low < high;) {
    const Bytes middle = (low + high + 1) / 2;
    fits(middle) ? low = middle : high = middle - 1;
  }
  return low * kGranule;
}

PagingError Explainer::no_room(const std::string& problem, const std::string& cure) const {
  return {
      problem + ". " + describe_tiers() + ". " + cure + "." + observers().describe_gpu_holders(),
      CUDA_ERROR_OUT_OF_MEMORY};
}

PagingError Explainer::cannot_allocate(Bytes size, Lack lack, const std::string& why) const {
  Bytes largest = largest_request(lack == Lack::kDisk ? Lack::kSpill : lack);
  if (largest >= size) largest = std::min(largest_request(Lack::kDisk), excess(size, kGranule));
  return no_room("cannot allocate " + format_bytes(size) + (why.empty() ? "" : ": " + why),
                 (largest > 0 ? "Up to " + format_at_most(largest) + " would fit. "
                              : "Nothing more would fit. ") +
                     cure_for(lack));
}

PagingError Explainer::cannot_run(Bytes operands, const std::string& why) const {
  return no_room(
      "cannot make room for the " + format_bytes(operands) + " that one GPU operation uses: " + why,
      "Up to " + format_at_most(limits_.operand_capacity()) + " would fit. " +
          cure_for(Lack::kMemory) + "; or work on smaller pieces");
}

void Explainer::watch_for_thrashing(Duration stalled) {
  if (options_.torture) return;
  const Traffic& moved = chunks_.residence.traffic();
  const PagingTotals now{Clock::now(), stalled, chunks_.forecaster.now(), moved.to_device,
                         moved.from_spill};
  const auto verdict = thrash_meter_.judge(
      now, chunks_.live(), chunks_.residence.bytes_in(Tier::kSpill), options_.patience());
  if (!verdict || !claim_thrash_warning()) return;

  const PagingTotals& then = verdict->since;
  const double span = seconds(now.at - then.at);
  const Bytes fetched =
      verdict->on_disk ? now.from_spill - then.from_spill : now.to_device - then.to_device;
  const Bytes room =
      limits_.capacity(Tier::kDevice) + (verdict->on_disk ? limits_.capacity(Tier::kHost) : 0);
  notice("the job is thrashing: it waited for " +
         std::to_string(std::lround(100 * seconds(now.stalled - then.stalled) / span)) +
         "% of the last " + std::to_string(std::lround(std::ceil(span))) + " s, fetching " +
         format_bytes(fetched) + (verdict->on_disk ? " from the disk" : " to the GPU") +
         (verdict->is_wasteful ? " to use about " + format_bytes(now.used - then.used) : "") +
         ". Its " + format_bytes(chunks_.live()) + " of data needs " +
         format_bytes(excess(chunks_.live(), room)) + " more " +
         (verdict->on_disk ? "memory" : "GPU memory") + ". " +
         either({verdict->on_disk ? host_cure() : "",
                 limits_.is_at_device_budget() ? "raise --device-budget" : "",
                 "do more work on each array before turning to the next"}));
}

}  // namespace oversub
