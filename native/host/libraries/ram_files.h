#pragma once

#include <sys/types.h>

#include <map>
#include <span>
#include <string>

#include "budget/budget_table.h"

namespace oversub::host {

// Whether so much may have been written to such files, or unmapped, that the last scan misleads.
bool ram_files_have_changed(const BudgetTable&, Bytes tolerance);

// The files that a budget's processes have created in RAM. Pages of those that no process maps are
// in no process's figures, so the scan of shared pages counts them here. Not thread-safe.
class RamFiles {
 public:
  void take_reports(BudgetHeader&);

  // Takes the reports, and forgets deleted files. `processes` are all of the budget's. While the
  // files are all new, and smaller together than `tolerance`, they are left out.
  void measure(BudgetHeader&, std::span<const pid_t> processes, Bytes tolerance);

  // Each counts in the process that made it, or in this one once that has gone.
  void publish(BudgetTable&) const;

 private:
  using Id = std::pair<dev_t, ino_t>;
  struct File {
    std::uint64_t owner;
    std::string folder;
    std::string link;  // to its maker's descriptor, for one that has no name
    Instant reported_at = Clock::now();
    Bytes size = ~Bytes{0};
    Bytes mapped = 0;
  };

  // Lowers each size to what it is now, and returns their sum.
  Bytes read_sizes();
  void add_mapped_by(pid_t);

  std::map<Id, File> files_;
};

}  // namespace oversub::host
