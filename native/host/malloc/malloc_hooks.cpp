#include "host/malloc/malloc_hooks.h"

#include <malloc.h>

#include <cerrno>
#include <cstring>

#include "base/observers.h"
#include "base/own_memory.h"
#include "base/soft_limit.h"
#include "budget/budget_table.h"
#include "budget/host_claim.h"
#include "budget/host_room.h"
#include "budget/ledger.h"
#include "budget/limit_cause.h"
#include "host/arrays/arrays.h"
#include "host/arrays/bus_error.h"
#include "host/arrays/evictor.h"
#include "host/arrays/file_migrator.h"
#include "host/arrays/filling.h"
#include "host/arrays/memory_calls.h"
#include "host/malloc/refusal.h"
#include "host/malloc/sampler.h"
#include "host/malloc/shim_loader.h"
#include "host/threads/blocking_calls.h"
#include "host/watchdog/cells.h"
#include "host/watchdog/gauge.h"
#include "host/watchdog/usage_exchange.h"
#include "host/watchdog/watchdog.h"

namespace oversub::host {
namespace {

// For a block this large, a fresh look at the process costs nothing by comparison.
constexpr Bytes kWorthALook = 32 * kMiB;
// Its plan leaves 640 MiB spare. A thread fills 200 MiB of huge pages in one tick of the scheduler.
constexpr Bytes kLeastLimitForHugePages = 4 * kGiB;

constinit std::atomic<Shim*> g_shim{nullptr};
constinit Clock::time_point g_next_look;  // under the lock
constinit std::atomic<Clock::time_point> g_next_explanation{};

const Allocator& next() { return g_shim.load(std::memory_order_relaxed)->next; }

void* allocate_plainly(const Request& request) {
  if (request.alignment) return next().memalign(request.alignment, request.size);
  return request.zeroed ? next().calloc(1, request.size) : next().malloc(request.size);
}

bool seems_to_fit(Bytes size) { return Arrays::instance().coming() + size <= birth_room(); }

// Both figures overstate: the reading may predate a free, and blocks get filled.
bool look_again(Bytes size, Arrays::Zeros zeros = Arrays::Zeros::kNone) {
  const Arrays::Lock lock;
  const auto start = Clock::now();
  if (size < kWorthALook && start < g_next_look) return false;
  Arrays::instance().recount_untouched(zeros);
  read_state();
  g_next_look = Clock::now() + 20 * (Clock::now() - start);
  return true;
}

// Says so first and looks afterwards, so that two processes do not count on the same room.
bool claims_room(Bytes size) {
  const Arrays::Lock lock;
  Arrays::instance().recount_untouched();
  Ledger::instance().note_busy();
  expect_arrays(Arrays::instance().coming() + size);
  read_state();
  if (seems_to_fit(size)) return true;
  expect_arrays(0);
  return false;
}

bool fits_as_ordinary(Bytes size) {
  if (const Account& host = Ledger::instance().host;
      host.others() > 0 && size > host.limit() / 64) {
    if (claims_room(size)) return true;
    trim_heap();
    refresh_others();
    return claims_room(size);
  }
  if (seems_to_fit(size)) return true;
  trim_heap();
  return look_again(size) && seems_to_fit(size);
}

// With no file to be had, a block may take what the plan would have kept for other uses.
bool fits_at_all(Bytes size) {
  if (size > Ledger::instance().host.limit()) return false;
  if (runs_cells()) malloc_trim(0);
  look_again(kWorthALook);
  return make_host_room(size + Arrays::instance().coming());
}

// Zeros take RAM only where they are touched, and move to a file once that no longer fits. It is
// enough that they could.
bool may_stay_zero(Bytes size) {
  // Another calloc may fill them at once, as tcmalloc's does.
  if (!g_shim.load()->next_is_glibc) return false;
  Arrays& arrays = Arrays::instance();
  const Arrays::Lock lock;
  if (arrays.expects_filling(size)) return false;
  const Bytes past_ram = excess(arrays.untouched + size, birth_room());
  return past_ram == 0 ||
         (!arrays.store.folder().empty() && past_ram <= Ledger::instance().spill.room() &&
          arrays_seem_able_to_move());
}

// Huge pages fill ten times faster than small ones, and would overrun a small budget before a
// thread has been paused. There, zeros that do not fit get them only in a part that does.
Bytes huge_part_of_zeros(Bytes size) {
  if (size < kHugePage) return 0;
  if (Ledger::instance().host.limit() >= kLeastLimitForHugePages) return size;
  const Arrays& arrays = Arrays::instance();
  const auto fits = [&] { return seems_to_fit(arrays.untouched_huge + size); };
  if (fits() || (look_again(size, Arrays::Zeros::kInHugePages) && fits())) return size;
  return std::min(size, excess(birth_room() / 2, arrays.coming() + arrays.untouched_huge));
}

void note_ordinary(void* block, Bytes size, bool is_zeros = false) {
  try {
    Arrays& arrays = Arrays::instance();
    const Bytes huge_part = is_zeros ? huge_part_of_zeros(size) : 0;
    const Arrays::Lock lock;
    if (!is_zeros) return arrays.add_ordinary(static_cast<char*>(block), size);
    arrays.add_zeros(static_cast<char*>(block), size, huge_part);
    // The watchdog chose the length of its rest without these.
    if (size >= kHugePage && arrays.untouched > birth_room()) wake_watchdogs();
  } catch (const std::bad_alloc&) {
    // It merely cannot move.
  }
}

void* allocate_ordinary(const Request& request, bool is_zeros = false) {
  void* block = allocate_plainly(request);
  if (block) note_ordinary(block, request.size, is_zeros);
  return block;
}

void* allocate_in_file(const Request& request) {
  char* block = nullptr;
  Arrays::Fresh fresh;
  try {
    const Arrays::Lock lock;
    block = Arrays::instance().add_in_file(request.size, request.alignment, fresh);
  } catch (const std::bad_alloc&) {
    errno = ENOMEM;
  }
  if (!block) return nullptr;
  if (request.size >= kWorthALook) wake_watchdogs();
  if (fresh.header_size) write_malloc_header(block, fresh.header_size);
  if (request.zeroed && !fresh.is_zero) std::memset(block, 0, request.size);
  return block;
}

Message why_no_file(int error) {
  const Account& spill = Ledger::instance().spill;
  const char* folder = Arrays::instance().store.folder().c_str();
  if (!*folder) return Message("there is no local disk to spill to. Name one with --spill-dir");
  if (error == Region::kAllIsLocked) return Message("mlockall keeps all new memory locked in RAM");
  if (error == ExtentStore::kOverBudget) {
    const bool is_budget = is_at_spill_budget();
    return Message("%s is used of the %s that %s allows in %s. %s, or %s",
                   format_bytes(spill.used()).c_str(), format_bytes(spill.limit()).c_str(),
                   spill.cause(), folder, host_cure(),
                   is_budget ? "raise --spill-budget" : "choose another disk with --spill-dir");
  }
  if (const rlim_t cap = soft_limit(RLIMIT_AS); error == ENOMEM && cap != RLIM_INFINITY) {
    return Message("ulimit -v caps the address space, files included, at %s. Raise it",
                   format_bytes(cap).c_str());
  }
  return Message(
      "a spill file in %s failed: %s. Make room there, or choose another disk with "
      "--spill-dir",
      folder, std::strerror(error));
}

void explain_refusal(Bytes size, int file_error) {
  const bool is_due = runs_cells() || Clock::now() >= g_next_explanation.load();
  if (!is_due && !observers().is_tracing()) return;
  if (is_due) g_next_explanation = Clock::now() + 1s;
  const State state = read_state();
  // Handling the error takes a little.
  const Bytes in_ram =
      excess(state.own_room(), Arrays::instance().coming() + state.slack + 4 * kMiB);
  const Bytes in_file = file_error == ExtentStore::kOverBudget
                            ? excess(Ledger::instance().spill.room(), 2 * segment_size(state.limit))
                            : 0;
  const Message reason("cannot allocate %s of host memory: %s, and %s. Up to %s would fit",
                       format_bytes(size).c_str(), describe_use(state).c_str(),
                       why_no_file(file_error).c_str(),
                       format_at_most(std::max(in_ram, in_file)).c_str());
  is_due ? report_refusal(reason) : observers().ran_out_of_memory(with_host_holders(reason));
}

void* allocate_array(const Request& request) {
  watch_this_fork();
  if (request.zeroed && may_stay_zero(request.size)) {
    if (void* block = allocate_ordinary(request, true)) return block;
  }
  // Under strict overcommit or ulimit -d the allocator can fail where a file will do.
  if (void* block = fits_as_ordinary(request.size) ? allocate_ordinary(request) : nullptr) {
    return block;
  }
  if (void* block = allocate_in_file(request)) return block;
  const int file_error = errno;
  if (is_spared(request.size)) return allocate_ordinary(request);
  if (void* block = fits_at_all(request.size) ? allocate_ordinary(request) : nullptr) return block;
  explain_refusal(request.size, file_error);
  return nullptr;
}

void* listed(void* block, Bytes size) {
  if (block && size >= kSmallestArray) observers().host_array_made(block, size);
  return block;
}

// It is aligned as an array is, so the shim tells us of its end and needs no test for it.
void* allocate_sample(const Request& request, Bytes weight) {
  // Too large for glibc's per-thread cache, which would hand the aligned address out again and
  // again.
  const Bytes size = std::max<Bytes>(request.size, 2 * kKiB);
  void* block = next().memalign(std::max(request.alignment, kArrayAlignment), size);
  if (!block) return allocate_plainly(request);
  if (request.zeroed) std::memset(block, 0, request.size);
  observers().small_blocks_sampled(block, weight, blocks_in_sample(weight, request.size));
  return block;
}

// errno is the program's, unless the allocation fails.
template <class Allocate>
void* setting_errno(Allocate allocate) {
  const int before = errno;
  void* block = allocate();
  errno = block ? before : ENOMEM;
  return block;
}

void* allocate(const Request& request) {
  if (this_thread_is_exempt() || request.size > PTRDIFF_MAX / 2) return allocate_plainly(request);
  return setting_errno([&]() -> void* {
    if (request.size >= kSmallestArray) {
      void* block = allocate_array(request);
      if (request.size >= kWorthALook && Arrays::instance().in_files > 0) await_window();
      return listed(block, request.size);
    }
    if (!admit_small(request.size, request.caller)) return nullptr;
    const Bytes weight = sample_weight(request);
    return weight ? allocate_sample(request, weight) : allocate_plainly(request);
  });
}

// Returns whether the allocator has yet to free the block.
bool forget(void* block) {
  if (Arrays::Lock::is_held() || OwnMemoryOnly::active()) return true;
  const int before = errno;
  observers().host_array_gone(block);
  const Arrays::Lock lock;
  const bool is_allocators = Arrays::instance().remove(static_cast<char*>(block));
  errno = before;
  return is_allocators;
}

void free_block(void* block) {
  if (forget(block)) next().free(block);
}

Bytes size_in_file(void* block) {
  if (Arrays::Lock::is_held()) return 0;
  const Arrays::Lock lock;
  return Arrays::instance().size_in_file(static_cast<char*>(block));
}

std::size_t usable_size(void* block) {
  if (Arrays::Lock::is_held()) return next().usable_size(block);
  const Arrays::Lock lock;
  const Arrays& arrays = Arrays::instance();
  char* start = static_cast<char*>(block);
  return arrays.is_allocators(start) ? next().usable_size(block) : arrays.size_in_file(start);
}

void* move_into(void* copy, Bytes size, void* block) {
  const Bytes old_size = usable_size(block);
  if (!copy) return size <= old_size ? block : nullptr;
  std::memcpy(copy, block, std::min(old_size, size));
  free_block(block);
  return copy;
}

void* resize_in_file(void* block, Bytes size) {
  try {
    const Arrays::Lock lock;
    return Arrays::instance().resize_in_file(static_cast<char*>(block), size);
  } catch (const std::bad_alloc&) {
    return nullptr;
  }
}

// Null, too, if the block has just begun to move to a file.
void* reallocate_ordinary(void* block, Bytes old_size, Bytes size) {
  Arrays& arrays = Arrays::instance();
  {
    const Arrays::Lock lock;
    if (arrays.size_in_file(static_cast<char*>(block))) return nullptr;
    arrays.remove(static_cast<char*>(block));
  }
  observers().host_array_gone(block);
  void* resized = next().realloc(block, size);
  if (const Bytes now = resized ? size : old_size; now >= kSmallestArray) {
    note_ordinary(resized ? resized : block, now);
    if (!this_thread_is_exempt()) listed(resized ? resized : block, now);
  }
  return resized;
}

// Neither an array nor a sample.
bool is_unlisted(void* block) {
  return reinterpret_cast<std::uintptr_t>(block) % kArrayAlignment != 0 &&
         next().usable_size(block) < kSmallestArray;
}

void* reallocate(void* block, const Request& request) {
  if (!block) return allocate(request);
  if (Arrays::Lock::is_held()) return next().realloc(block, request.size);
  if (request.size == 0) {
    free_block(block);
    return nullptr;
  }
  return setting_errno([&]() -> void* {
    if (request.size > PTRDIFF_MAX / 2) return nullptr;
    if (request.size < kSmallestArray && !is_refusing()) {
      if (const Bytes weight = this_thread_is_exempt() ? 0 : sample_weight(request)) {
        return move_into(allocate_sample(request, weight), request.size, block);
      }
      if (is_unlisted(block)) return next().realloc(block, request.size);
    }
    if (!size_in_file(block)) {
      const Bytes old_size = next().usable_size(block), growth = excess(request.size, old_size);
      const bool may_stay =
          growth == 0 || this_thread_is_exempt() ||
          (request.size < kSmallestArray ? !is_refusing() : fits_as_ordinary(growth));
      if (may_stay) {
        if (void* resized = reallocate_ordinary(block, old_size, request.size)) return resized;
      }
    } else if (void* resized = resize_in_file(block, request.size)) {
      observers().host_array_gone(block);
      return listed(resized, request.size);
    }
    return move_into(allocate(request), request.size, block);
  });
}

bool prepare_pin(const void* start, Bytes size, std::optional<HostClaim>& claim) {
  auto* first = static_cast<char*>(const_cast<void*>(start));
  if (!claim_room_to_fill(first, size, claim)) return false;
  const Arrays::Lock lock;
  return Arrays::instance().pin(first, size);
}

constexpr Hooks kHooks{allocate, reallocate, free_block, usable_size};

}  // namespace

bool hook_malloc(const std::string& folder) {
  if (g_shim) return true;
  static const AttachedShim attached = attach_shim();
  Shim* shim = attached.shim;
  if (!shim) return false;
  Arrays::instance().frees_may_be_missed = attached.is_late;
  Arrays::instance().store.set_folder(folder);
  if (!start_evictor()) return false;
  explain_bus_errors();
  interpose_blocking_calls();
  interpose_memory_calls();
  Ledger::instance().on_host_pin = prepare_pin;
  read_state();
  prepare_sampler();
  g_shim = shim;
  shim->hooks = &kHooks;
  hook_small_mallocs(false);
  return true;
}

bool malloc_is_hooked() { return g_shim != nullptr; }

void hook_small_mallocs(bool hooked) {
  Shim* shim = g_shim;
  if (!shim || !shim->hooks) return;
  hooked |= observers().is_tracing();
  // Every malloc reads this cache line, so leave it be unless it changes.
  if (const std::size_t from = hooked ? 0 : kSmallestArray; shim->threshold != from) {
    shim->threshold = from;
  }
}

}  // namespace oversub::host
