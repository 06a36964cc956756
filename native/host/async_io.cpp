#include "host/async_io.h"

#include <algorithm>
#include <atomic>

#include "common/directory.h"
#include "host/message.h"
#include "host/proc_file.h"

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

// Whether each request to it has had its one answer.
bool is_idle_io_uring(std::uint64_t inode) {
  bool is_idle = false;
  for_each_number_in("/proc/self/fdinfo", [&](int descriptor, int) {
    std::optional<std::uint64_t> its_inode, taken, queued, answered;
    for_each_line(Message("/proc/self/fdinfo/%d", descriptor).c_str(), [&](std::string_view line) {
      if (const auto number = number_after("ino:", line)) its_inode = number;
      if (const auto number = number_after("SqHead:", line)) taken = number;
      if (const auto number = number_after("SqTail:", line)) queued = number;
      if (const auto number = number_after("CqTail:", line)) answered = number;
    });
    is_idle |= its_inode == inode && taken && taken == queued && taken == answered;
  });
  return is_idle;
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
  return std::ranges::any_of(mappings.all(), [](const Mapping& each) {
    if (each.kind == Mapping::Kind::kIoUring) return !is_idle_io_uring(each.file.inode);
    return each.kind == Mapping::Kind::kAioRing &&
           !is_idle(*reinterpret_cast<AioRing*>(each.start));
  });
}

}  // namespace oversub::host
