#include "observe/call_recorder/records.h"

#include "observe/trace/format.h"
#include "observe/trace/trace.h"

namespace oversub::tune {
namespace {

constinit std::atomic<Bytes> g_written{0};
constinit std::atomic<bool> g_ended{false};

}  // namespace

bool is_recording() { return trace::on() && !g_ended.load(std::memory_order_relaxed); }

void write_record(std::uint8_t kind, std::span<const std::byte> head,
                  std::span<const std::byte> rest) {
  if (!is_recording()) return;
  // Launches far outnumber other events, and must leave room for them.
  static const End end{trace::limit() / 3};
  const Bytes size = sizeof(trace::format::Record) + head.size() + rest.size();
  if (g_written.fetch_add(size, std::memory_order_relaxed) + size <= end.share) {
    trace::event(kind, head, rest);
  } else if (!g_ended.exchange(true)) {
    trace::event(End::kKind, std::as_bytes(std::span(&end, 1)));
  }
}

}  // namespace oversub::tune
