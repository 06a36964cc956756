#include "host/arrays/read_ahead.h"

#include <algorithm>
#include <deque>
#include <list>

#include "base/own_threads.h"
#include "base/wakeup.h"
#include "host/arrays/arrays.h"
#include "host/arrays/pages.h"
#include "host/watchdog/gauge.h"

namespace oversub::host {
namespace {

constexpr Bytes kDeepest = 128 * kMiB;
// Each thread has two huge pages in flight.
constexpr int kHelpers = 2;
constexpr auto kAbandonedAfter = 1s;

// Pages are read into the cache but not mapped, so the page table shows how far the program is.
struct Pass {
  SegmentRef next;
  Direction direction;
  std::deque<SegmentRef> ahead;
  Clock::time_point advanced_at = Clock::now();
  bool is_followed = false;
};

struct Read {
  std::shared_ptr<ArrayFile> file;
  Span span;
};

class Reader {
 public:
  Bytes room() const { return std::min(budget_, passes_.size() * kDeepest); }

  void add(SegmentRef segment, Direction direction, Bytes budget) {
    budget_ = budget;
    const auto has_it = [&](const Pass& pass) { return pass.next == segment; };
    if ((passes_.size() + 1) * segment.get()->span.size > budget) return;
    if (std::ranges::any_of(passes_, has_it)) return;
    passes_.push_back({std::move(segment), direction});
    leader_.notify();
  }

  // Only the leader polls. When it has a read to wait for, the helpers look for another.
  void run(bool is_leader) {
    Wakeup& wakeup = is_leader ? leader_ : helpers_;
    for (;;) {
      const auto ticket = wakeup.ticket();
      bool idle = false;
      try {
        if (const auto read = choose(idle)) {
          if (is_leader) helpers_.notify();
          read->file->start_reading(read->span);
          continue;
        }
      } catch (const std::bad_alloc&) {
      }
      wakeup.wait(ticket, idle || !is_leader ? Clock::duration(1h) : 1ms);
    }
  }

 private:
  std::optional<Read> choose(bool& idle) {
    const State state = read_state();
    const Plan plan = plan_for(state);
    const Arrays::Lock lock;
    for (Pass& pass : passes_) follow(pass);
    passes_.remove_if([](const Pass& pass) {
      const Segment* next = pass.next.get();
      return !next || next->read_ahead || pass.next.region->read_size != ReadSize::kHuge ||
             Clock::now() - pass.advanced_at > kAbandonedAfter;
    });
    idle = passes_.empty();
    if (idle || state.cached > plan.window + plan.lead / 2) return std::nullopt;

    Pass& pass = *std::ranges::min_element(passes_, {}, [](auto& p) { return p.ahead.size(); });
    Segment& segment = *pass.next.get();
    const Bytes depth = std::min(kDeepest, budget_ / passes_.size());
    if (!pass.ahead.empty() && (pass.ahead.size() + 1) * segment.span.size > depth) {
      return std::nullopt;
    }
    segment.read_ahead = true;
    pass.ahead.push_back(std::exchange(pass.next, step(pass.next, pass.direction)));
    // The next slab may still have the size from other work.
    if (Region* next = pass.next.region.get();
        next && pass.is_followed && next != pass.ahead.back().region.get()) {
      next->read_size = ReadSize::kHuge;
    }
    return Read{segment.extent->file(), segment.span};
  }

  static void follow(Pass& pass) {
    while (!pass.ahead.empty()) {
      const Segment* segment = pass.ahead.front().get();
      const bool is_forward = pass.direction == Direction::kForward;
      if (segment && !page_map::is_mapped(segment->address +
                                          (is_forward ? 0 : segment->span.size - kPageSize)))
        return;
      pass.is_followed = true;
      pass.ahead.pop_front();
      pass.advanced_at = Clock::now();
    }
  }

  Wakeup leader_;
  Wakeup helpers_;
  std::list<Pass> passes_;
  Bytes budget_ = 0;
};

constinit Reader* g_reader = nullptr;

}  // namespace

bool start_read_ahead() {
  // A forked child abandons its parent's.
  g_reader = new Reader;
  for (int i = 0; i < kHelpers; ++i) {
    start_own_thread("oversub-reader", [] { g_reader->run(false); });
  }
  return start_own_thread("oversub-reader", [] { g_reader->run(true); });
}

void read_ahead_from(SegmentRef segment, Direction direction, Bytes budget) {
  g_reader->add(std::move(segment), direction, budget);
}

Bytes room_for_read_ahead() { return g_reader->room(); }

}  // namespace oversub::host
