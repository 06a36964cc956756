#pragma once

#include <sys/types.h>

#include <map>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "base/bytes.h"
#include "base/proc_file.h"
#include "base/wakeup.h"

// What /proc says of other processes.
namespace oversub::host {

// Its `anonymous` includes swap. Nothing for a process that has gone, or is exiting.
std::optional<MemoryStatus> resident_in(pid_t);

// With each shared page divided among those that map it. Takes milliseconds for each GiB.
struct Proportional {
  Bytes anonymous = 0;
  Bytes anonymous_elsewhere = 0;
  Bytes shared = 0;
};

std::optional<Proportional> proportional_in(pid_t);

std::optional<pid_t> parent_of(pid_t);

// The parent of a process that has forked off and not called exec since.
std::optional<pid_t> forked_from(pid_t);

// Each copy of a page that a fork shared is one of these.
std::uint64_t page_faults_in(pid_t);

// Safe to print.
std::string name_of(pid_t);

// A number is used again, but not with the same time of birth.
struct ProcessId {
  pid_t pid = 0;
  std::uint64_t born_at = 0;

  auto operator<=>(const ProcessId&) const = default;
};

// Does nothing if that process has gone.
void send_signal(ProcessId, int signal);

// Follows the members' descendants, also once their parents have gone.
class Descendants {
 public:
  // Those that are in no budget, and have memory of their own.
  std::vector<ProcessId> find(const std::set<pid_t>& members);

 private:
  struct Entry {
    ino_t folder;
    pid_t parent;
    std::uint64_t born_at;
    bool descends = false;
    bool is_judged = false;
    bool has_other_budget = false;
    Clock::time_point checked_at;
  };

  void list_processes();
  bool descends(pid_t, const std::set<pid_t>& members);

  std::map<pid_t, Entry> all_;
};

}  // namespace oversub::host
