#pragma once

#include <array>
#include <vector>

#include "gpu/pager/demand.h"
#include "gpu/pager/residence.h"
#include "policy/forecast.h"

namespace oversub {

// Decides which moves to start. One pass serves the waiting call, then the budgets, then what the
// forecast says comes next. Room is made by evicting what is needed last, among chunks whose work
// has finished: a move never waits for the program. Guarded by the pager's lock.
class Planner {
 public:
  struct Situation {
    Demand* demand;
    std::uint64_t latest_call;
    Bytes chunk_size;
    Bytes host_spare;
    bool prefetch;
    bool torture;
    bool maps_host;
  };

  Planner(const Table& table, Residence& residence, const Forecaster& forecaster)
      : table_(table), residence_(residence), forecaster_(forecaster) {}

  void plan(const Situation& situation);

  // Whether the last pass passed over a chunk in use, so that the end of its work is news.
  bool met_unfinished_work() const { return met_unfinished_work_; }
  // Mapped chunks that the last pass would have evicted on request, had it been able to.
  int left_to_expel() const { return left_to_expel_; }

 private:
  struct Candidate {
    Chunk* chunk;
    Bytes distance;
    Bytes score;  // Distance, discounted by the cost of evicting it.
  };
  // Candidates in order of score. Most passes look at only a few, so it is a heap.
  class Ranking {
   public:
    void clear() { heap_.clear(), built_ = false; }
    void add(Candidate candidate) { heap_.push_back(candidate); }
    const Candidate* best();
    void pop();

   private:
    std::vector<Candidate> heap_;
    bool built_ = false;
  };
  // What the steps of an eviction cost on this bus, where loading the chunk again costs 1.
  struct Costs {
    double remap_in_bytes;  // It is the same for every size of chunk.
    double write_back;
    double pinning;
  };
  // The room that this pass is making in one memory tier.
  struct Room {
    Ranking victims;
    Bytes owed = 0;        // To chunks that wait for a frame.
    Bytes deferred = 0;    // Victims that are chosen, and wait for a lane or a frame themselves.
    Bytes busy = 0;        // Better victims than those left, passed over as unfinished.
    Bytes busy_score = 0;  // The least among as many of those as are needed.
  };

  Costs measured_costs() const;
  void survey();
  void serve_demand();
  void keep_to_budgets();
  void prefetch();
  void tidy();

  // `horizon` is the score that a victim must beat to make way for this chunk.
  void fetch(Chunk& chunk, Tier goal, Bytes horizon);
  FramePtr obtain(Tier tier, Bytes size, Lane lane, Bytes horizon);
  void make_room(Tier tier, Bytes horizon);
  bool page_out(Chunk& chunk, Bytes horizon);
  bool spill_out(Chunk& chunk);
  bool remap(Action action, Chunk& chunk);

  Room& room(Tier tier) { return tier == Tier::kDevice ? device_ : host_; }
  bool has_enough_asked(Tier tier);
  bool is_idle(const Chunk& chunk);
  bool is_bus_in_use() const;
  bool stays_on_host(const Chunk& chunk) const;
  Bytes score_as_victim(const Chunk& chunk, const Forecast& next) const;
  bool is_dead(const Chunk& chunk) const;
  bool is_wanted(const Chunk& chunk) const { return chunk.wanted_by == pass_; }

  const Table& table_;
  Residence& residence_;
  const Forecaster& forecaster_;

  Situation now_{};
  Costs costs_{};
  std::uint64_t pass_ = 0;
  Room device_;
  Room host_;
  Ranking upcoming_;
  Bytes early_on_device_ = 0;  // Fetched, and not yet used.
  std::vector<Chunk*> to_tidy_;
  int left_to_expel_ = 0;
  bool met_unfinished_work_ = false;
};

}  // namespace oversub
