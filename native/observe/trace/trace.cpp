#include "observe/trace/trace.h"

#include <unistd.h>

#include <filesystem>
#include <fstream>

#include "base/fork_handlers.h"
#include "base/notice.h"
#include "base/soft_limit.h"
#include "observe/call_recorder/recorder.h"
#include "observe/trace/children.h"
#include "observe/trace/recorder.h"

namespace oversub::trace {

std::atomic<bool> g_on{false};

namespace {

std::atomic<Recorder*> g_recorder{nullptr};
std::atomic<bool> g_has_used_gpu{false};
std::atomic<pid_t> g_knows_fates{0};

// Every forked child holds some small blocks, which are not yet worth a file.
constexpr Bytes kSamplesWorthAFile = 4 * kMiB;

// A record that finds no memory is lost, which is better than failing the program's call.
template <class Change>
auto record(Change change) -> decltype(change(std::declval<Journal&>())) {
  try {
    if (on()) return g_recorder.load()->edit(change);
  } catch (const std::bad_alloc&) {
  }
  return decltype(change(std::declval<Journal&>()))();
}

void record_event(auto change) {
  if (!on()) return;
  g_recorder.load()->open_if_forked();
  record(change);
}

// Flattened, since it runs twice an operation, and finds its code out of the cache each time.
[[gnu::flatten]] void record_block(format::Kind kind, const Block& block) {
  const Instant now = record([&](Journal& journal) { return journal.block(kind, block); });
  if (on()) g_recorder.load()->flush_if_cheap(now);
}

void record_sample(format::Kind kind, const Block& block) {
  const Bytes held = record([&](Journal& journal) { return journal.sampled(kind, block); });
  if (kind == format::kAllocated && held >= kSamplesWorthAFile) g_recorder.load()->open_if_forked();
}

// An instant that was never set lies before any start, and so gives 0.
std::uint64_t nanoseconds_in(Duration span) {
  return std::max<std::int64_t>(std::chrono::nanoseconds(span).count(), 0);
}

std::uint64_t nanoseconds_since(Instant start) { return nanoseconds_in(since(start)); }

// Passing `ulimit -f` would end the program with SIGXFSZ.
Bytes usable_limit(const std::string& path, Bytes limit) {
  const Bytes usable = std::min<Bytes>(limit, soft_limit(RLIMIT_FSIZE));
  if (usable >= kSmallestLimit) return usable;
  throw std::runtime_error(
      "cannot write a trace to " + path + ": " + (usable == limit ? "trace_limit" : "ulimit -f") +
      " allows " + format_bytes(usable) + ", and a trace needs " + format_bytes(kSmallestLimit));
}

void describe_process() {
  std::ifstream words("/proc/self/cmdline");
  describe("command", std::string(std::istreambuf_iterator<char>(words), {}));
  char host[256] = "";
  gethostname(host, sizeof host - 1);
  describe("host", host);
  if (const char* rank = std::getenv("RANK")) describe("rank", rank);
}

}  // namespace

void begin_run(const std::string& path) { File::begin_run(std::filesystem::absolute(path)); }

void start(const std::string& path, Bytes limit) {
  static std::mutex starting;
  static std::atomic<bool> started{false};
  if (started) return;
  const std::lock_guard lock(starting);
  if (started) return;
  const Exemption exemption;
  auto* recorder = new Recorder(std::filesystem::absolute(path), usable_limit(path, limit));
  g_recorder = recorder;
  g_on = true;
  try {
    describe_process();
    recorder->open();
  } catch (...) {
    g_on = false;
    throw;
  }
  started = true;
  on_fork(ForkStage::kTrace, {[] { g_recorder.load()->before_fork(); },
                              [] { g_recorder.load()->after_fork_in_parent(); },
                              [] { g_recorder = g_recorder.load()->after_fork_in_child(); }});
  set_notice_listener([](std::string_view text, bool is_alert) {
    message(is_alert ? Level::kAlert : Level::kNotice, text);
  });
  std::atexit(stop);
  watch_children();
  call_recorder::start_recording();
}

void stop() {
  static std::atomic<pid_t> stopped{0};
  if (!on() || stopped.exchange(getpid()) == getpid()) return;
  if (g_knows_fates == getpid()) g_recorder.load()->open_if_forked();
  g_recorder.load()->close();
  g_on = false;
}

Bytes limit() { return on() ? g_recorder.load()->limit() : 0; }

void describe(std::string_view key, std::string_view value) {
  record([&](Journal& journal) { journal.describe(key, value); });
}

Name name(std::string_view text) {
  return record([&](Journal& journal) { return journal.name(text); });
}

Site site(std::string_view file, std::uint32_t line, std::string_view function, Site caller) {
  return record([&](Journal& journal) {
    return journal.site(journal.name(file), line, journal.name(function), caller);
  });
}

void allocated(const Block& block) {
  if (block.stands_for) return record_sample(format::kAllocated, block);
  // A program may choose its GPUs at any time before it first uses one.
  if (block.device != kNoDevice && on() && !g_has_used_gpu.load(std::memory_order_relaxed)) {
    g_has_used_gpu = true;
    if (const char* gpus = std::getenv("CUDA_VISIBLE_DEVICES")) describe("visible_gpus", gpus);
  }
  if (on()) g_recorder.load()->open_if_forked();
  record_block(format::kAllocated, block);
}

void freed(const Block& block) {
  if (block.stands_for) return record_sample(format::kFreed, block);
  // A forked child that only lets go of its parent's blocks needs no file.
  record_block(format::kFreed, block);
}

void moved(const MoveEvent& move) {
  record_event([&](Journal& journal) {
    const format::Move record{
        .duration = nanoseconds_since(move.start),
        .address = move.address,
        .size = move.size,
        .device = move.device,
        .route = move.route ? static_cast<std::uint16_t>(*move.route) : format::kNoRoute,
        .copied = move.route && move.copied,
        .transfer_start = nanoseconds_in(move.transfer_start - move.start),
        .transfer_end = nanoseconds_in(move.transfer_end - move.start),
        .remapping = nanoseconds_in(move.remapping),
        .pinning = nanoseconds_in(move.pinning)};
    journal.event(format::kMoved, format::bytes_of(record));
  });
}

void stalled(int device, Bytes operands, Instant start, const StallCauses& causes) {
  record_event([&](Journal& journal) {
    journal.stall({.duration = nanoseconds_since(start),
                   .operands = operands,
                   .device = device,
                   .loading = nanoseconds_in(causes.loading),
                   .write_back = nanoseconds_in(causes.write_back),
                   .disk = nanoseconds_in(causes.disk),
                   .remapping = nanoseconds_in(causes.remapping),
                   .kernels = nanoseconds_in(causes.kernels)});
  });
}

void message(Level level, std::string_view text, Site site) {
  if (!on()) return;
  // Other messages may come from a signal handler, where no file can be made.
  if (level == Level::kOutOfMemory) g_recorder.load()->open_if_forked();
  g_recorder.load()->write_through([&](Journal& journal) { journal.message(level, text, site); });
}

void fate(int process, Fate what, int number) {
  if (!on()) return;
  g_knows_fates = getpid();
  const format::Fate record{static_cast<std::uint32_t>(process), static_cast<std::uint32_t>(what),
                            static_cast<std::uint32_t>(number)};
  g_recorder.load()->write_through([&](Journal& journal) { journal.fate(record); });
}

void breakdown(int device, std::span<const Part> parts) {
  record([&](Journal& journal) { journal.breakdown(device, parts); });
}

void on_snapshot(void (*take)()) { Recorder::take_snapshot = take; }

[[gnu::flatten]] void event(std::uint8_t kind, std::span<const std::byte> head,
                            std::span<const std::byte> rest) {
  record_event([&](Journal& journal) { journal.event(kind, head, rest); });
}

bool keeps_events() {
  return record([](Journal& journal) { return journal.keeps_events(); });
}

}  // namespace oversub::trace
