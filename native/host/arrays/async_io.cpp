#include "host/arrays/async_io.h"

#include <algorithm>
#include <atomic>

#include "base/directory.h"
#include "base/message.h"
#include "base/proc_file.h"

namespace oversub::host {
namespace {

// The start of the ring of completions. A context is its address.
struct AioRing {
  unsigned id, size, head;
  std::atomic<unsigned> tail;
};

struct AioContext {
  std::atomic<std::uint64_t> ring;
  std::atomic<std::uint64_t> requests;
};

constinit AioContext g_contexts[256];

AioContext* find_context(std::uint64_t ring) {
  const auto found =
      std::ranges::find_if(g_contexts, [&](auto& each) { return each.ring == ring; });
  return found == std::end(g_contexts) ? nullptr : found;
}

// Fewer are ever in flight than the ring has places.
bool is_idle(const AioRing& ring) {
  const AioContext* context = find_context(reinterpret_cast<std::uint64_t>(&ring));
  return context && context->requests % ring.size == ring.tail;
}

// Whether each request to it has had its one answer, and it has no buffers.
bool is_idle_io_uring(int descriptor) {
  std::optional<std::uint64_t> taken, queued, answered, buffers;
  for_each_line(Message("/proc/self/fdinfo/%d", descriptor).c_str(), [&](std::string_view line) {
    if (const auto number = number_after("SqHead:", line)) taken = number;
    if (const auto number = number_after("SqTail:", line)) queued = number;
    if (const auto number = number_after("CqTail:", line)) answered = number;
    if (const auto number = number_after("UserBufs:", line)) buffers = number;
  });
  return taken && taken == queued && taken == answered && buffers == 0U;
}

// A ring may have a descriptor and no mapping, or only a mapping, through which nothing is told.
bool may_have_busy_io_uring(const Mappings& mappings) {
  const auto is_ring = [](const Mapping& each) { return each.kind == Mapping::Kind::kIoUring; };
  bool is_unexplained = std::ranges::any_of(mappings.all(), is_ring);
  bool any_busy = false;
  for_each_number_in("/proc/self/fd", [&](int descriptor, int listing) {
    const Message name("%d", descriptor);
    char target[32];
    const ssize_t length = readlinkat(listing, name.c_str(), target, sizeof target);
    if (length < 0 || !std::string_view(target, length).ends_with("[io_uring]")) return;
    any_busy |= !is_idle_io_uring(descriptor);
    is_unexplained = false;
  });
  return any_busy || is_unexplained;
}

}  // namespace

void note_aio_context(std::uint64_t context) {
  forget_aio_context(context);
  for (AioContext& each : g_contexts) {
    if (std::uint64_t none = 0; !each.ring.compare_exchange_strong(none, context)) continue;
    each.requests = 0;
    return;
  }
}

void forget_aio_context(std::uint64_t context) {
  if (AioContext* found = find_context(context)) found->ring = 0;
}

void note_aio_requests(std::uint64_t context, long count) {
  if (AioContext* found = find_context(context)) found->requests += count;
}

bool may_have_io_in_flight(const Mappings& mappings) {
  const auto is_busy_aio = [](const Mapping& each) {
    return each.kind == Mapping::Kind::kAioRing &&
           !is_idle(*reinterpret_cast<AioRing*>(each.start));
  };
  return std::ranges::any_of(mappings.all(), is_busy_aio) || may_have_busy_io_uring(mappings);
}

}  // namespace oversub::host
