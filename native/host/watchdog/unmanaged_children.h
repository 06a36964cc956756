#pragma once

#include "budget/budget_table.h"
#include "host/watchdog/processes.h"

namespace oversub::host {

// The descendants that do not run oversub. They cannot give way or be refused, only ended.
class Strangers {
 public:
  bool empty() const { return all_.empty(); }

  // Takes the census's figures. Returns whether they have changed much.
  bool publish(const std::map<ProcessId, Bytes>& held, BudgetHeader&);

  // The last rung, if a stranger has grown more than any member since the budget was last kept.
  void end_one_if_to_blame(BudgetHeader&);

 private:
  struct Stranger {
    Bytes held = 0;
    Bytes held_within_limit = 0;

    Bytes blame() const { return excess(held, held_within_limit); }
  };

  std::map<ProcessId, Stranger> all_;
  std::optional<Instant> intolerable_since_;
  ProcessId asked_to_end_;
  Instant deadline_;
};

}  // namespace oversub::host
