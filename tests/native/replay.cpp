// Replays an access log (see pager/access_log.h) through the real planner, with moves that
// carry no bytes. Prints the bytes loaded onto the GPU in the log's second half: by the planner,
// and by a policy that knows the future and evicts what is used last.

#include <algorithm>
#include <fstream>
#include <iostream>
#include <limits>
#include <set>
#include <sstream>
#include <utility>

#include "common/notice.h"
#include "pager/planner.h"

using namespace oversub;

namespace {

struct Line {
  char letter;
  std::vector<std::size_t> chunks;
};

struct Log {
  Bytes chunk_size = 0;
  Bytes capacity = 0;
  std::vector<Bytes> sizes;
  std::vector<Line> lines;
};

Log read_log(std::istream& input) {
  Log log;
  std::string format;
  int version = 0;
  input >> format >> version >> log.chunk_size >> log.capacity;
  if (format != "oversub-accesses" || version != 1) throw std::runtime_error("not an access log");
  for (std::string text; std::getline(input >> std::ws, text);) {
    Line line{text[0]};
    std::istringstream numbers(text.substr(1));
    for (std::size_t number; numbers >> number;) line.chunks.push_back(number);
    if (line.letter == 'n') {
      log.sizes.push_back(line.chunks.at(1));
      line.chunks.pop_back();
    }
    log.lines.push_back(std::move(line));
  }
  return log;
}

// The bus is taken to be the bottleneck: moves end, in order, only while a call waits.
class Replay {
 public:
  explicit Replay(const Log& log) : log_(log) {
    device_.set_limit(log.capacity);
    host_.set_limit(Bytes{1} << 50);
    forecaster_.set_capacity(log.capacity);
  }

  Bytes loaded_in_second_half() {
    Bytes at_half = 0;
    for (std::size_t index = 0; index < log_.lines.size(); ++index) {
      if (index == log_.lines.size() / 2) at_half = residence_.traffic().to_device;
      apply(log_.lines[index]);
    }
    return residence_.traffic().to_device - at_half;
  }

 private:
  void apply(const Line& line) {
    if (line.letter == 'u') return use(line.chunks);
    for (const std::size_t number : line.chunks) {
      if (line.letter == 'n') {
        allocations_.push_back(table_.make(log_.sizes[number], log_.chunk_size));
        table_.publish(allocations_.back());
      }
      Chunk& chunk = allocations_[number]->chunks[0];
      if (line.letter == 'n') {
        forecaster_.introduce(chunk.history, chunk.size);
        residence_.enter(chunk, nullptr);
      } else if (line.letter == 'd') {
        chunk.dead_from = calls_ + Chunk::kCallsOfGrace;
      } else if (line.letter == 'r') {
        if (std::exchange(chunk.dead_from, 0) && !chunk.mapped && !chunk.moving)
          residence_.clear(chunk);
      } else {
        while (chunk.moving) finish_a_move();
        residence_.leave(chunk);
        table_.withdraw(*chunk.owner);
      }
    }
  }

  void use(const std::vector<std::size_t>& numbers) {
    std::vector<Want> wants;
    ++calls_;
    for (const std::size_t number : numbers) {
      Chunk& chunk = allocations_[number]->chunks[0];
      chunk.named_by = calls_;
      chunk.note_use();
      wants.push_back({&chunk, true, false, Tier::kDevice});
    }
    forecaster_.observe([&](auto visit) {
      for (const Want& want : wants) visit(want.chunk->history, want.chunk->size);
    });
    Demand demand{wants};
    while (true) {
      demand.assign(log_.capacity, host_.limit());
      planner_.plan({&demand, calls_, log_.chunk_size, 0, true, false});
      if (demand.met()) return;
      if (residence_.queued() == 0) throw std::runtime_error("the planner is stuck");
      finish_a_move();
    }
  }

  void finish_a_move() {
    Move move = residence_.next();
    move.mapped = move.chunk->heading == Tier::kDevice || move.action == Action::kMap ||
                  move.action == Action::kBack;
    if (move.target) move.target->settle_trade();
    move.copied = true;
    move.digest = Digest{};
    residence_.finish(move);
  }

  const Log& log_;
  Gpu gpu_;
  Account device_, host_, disk_;
  SpillFile spill_{"", disk_};
  Table table_;
  Residence residence_{gpu_, device_, host_, spill_};
  Forecaster forecaster_;
  Planner planner_{table_, residence_, forecaster_};
  std::vector<std::shared_ptr<Allocation>> allocations_;
  std::uint64_t calls_ = 0;
};

// Belady's rule. Dead data leaves at once, and costs nothing to bring back.
Bytes least_loaded_in_second_half(const Log& log) {
  constexpr std::size_t kNever = std::numeric_limits<std::size_t>::max();
  std::vector<std::set<std::size_t>> uses(log.sizes.size());
  for (std::size_t index = 0; index < log.lines.size(); ++index) {
    if (log.lines[index].letter != 'u') continue;
    for (const std::size_t chunk : log.lines[index].chunks) uses[chunk].insert(index);
  }
  std::set<std::size_t> resident, with_data;
  Bytes held = 0, loaded = 0;
  for (std::size_t index = 0; index < log.lines.size(); ++index) {
    const Line& line = log.lines[index];
    for (const std::size_t chunk : line.chunks) {
      if (line.letter == 'u') {
        const bool had_data = !with_data.insert(chunk).second;
        if (!resident.insert(chunk).second) continue;
        held += log.sizes[chunk];
        if (had_data && index >= log.lines.size() / 2) loaded += log.sizes[chunk];
      } else if (line.letter == 'd' || line.letter == 'f') {
        with_data.erase(chunk);
        if (resident.erase(chunk)) held -= log.sizes[chunk];
      }
    }
    const auto next_use = [&](std::size_t chunk) {
      const auto next = uses[chunk].lower_bound(index);
      return next == uses[chunk].end() ? kNever : *next;
    };
    while (held > log.capacity) {
      held -= log.sizes[resident.extract(std::ranges::max_element(resident, {}, next_use)).value()];
    }
  }
  return loaded;
}

}  // namespace

int main(int, char** arguments) {
  set_quiet(true);
  CUcontext context;
  if (cuInit(0) || cuDevicePrimaryCtxRetain(&context, 0) || cuCtxSetCurrent(context)) return 1;
  std::ifstream input(arguments[1]);
  static const Log log = read_log(input);
  // Left alive, because its chunks hold frames of its own pools.
  static Replay& replay = *new Replay(log);
  std::cout << replay.loaded_in_second_half() << " " << least_loaded_in_second_half(log) << "\n";
}
