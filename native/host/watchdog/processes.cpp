#include "host/watchdog/processes.h"

#include <dirent.h>

#include <algorithm>
#include <csignal>
#include <cstdlib>
#include <utility>

#include "base/message.h"
#include "base/proc_file.h"
#include "budget/members.h"

namespace oversub::host {
namespace {

template <class Visit>
bool for_each_line_of(pid_t pid, const char* file, Visit visit) {
  return for_each_line(Message("/proc/%d/%s", pid, file).c_str(), visit);
}

Bytes size_after(std::string_view key, std::string_view line) {
  return number_after(key, line).value_or(0) * kKiB;
}

// Counted from after the name, which may hold anything.
std::optional<std::uint64_t> stat_field(std::string_view line, int index) {
  std::size_t at = line.rfind(')');
  while (index-- >= 0 && at != line.npos) at = line.find(' ', at + 1);
  return at == line.npos ? std::nullopt : number_after("", line.substr(at));
}

struct Birth {
  pid_t parent;
  std::uint64_t time;
};

std::optional<Birth> birth_of(pid_t pid) {
  std::optional<Birth> birth;
  for_each_line_of(pid, "stat", [&](std::string_view line) {
    if (const auto parent = stat_field(line, 1), time = stat_field(line, 19); parent && time) {
      birth = {static_cast<pid_t>(*parent), *time};
    }
  });
  return birth;
}

// A member holds its locks on the budget's file through mappings with no access.
bool is_in_other_budget(pid_t pid) {
  const std::string_view ours = budget_path(), name = ours.substr(ours.rfind('/') + 1);
  bool other = false;
  for_each_line_of(pid, "maps", [&](std::string_view line) {
    other |= line.ends_with(".budget") && line.find(" ---p ") != line.npos &&
             line.substr(line.rfind('/') + 1) != name;
  });
  return other;
}

// Between vfork and exec a child is in its parent's memory, and shows the parent's figures. Those
// change as its other threads run, so they are read before and after.
bool has_own_memory(pid_t pid, pid_t parent) {
  const auto before = resident_in(parent), own = resident_in(pid), after = resident_in(parent);
  if (!own || !before || !after) return own.has_value();
  const auto is_parents = [&](Bytes MemoryStatus::* figure) {
    const auto [least, most] = std::minmax((*before).*figure, (*after).*figure);
    return least <= (*own).*figure && (*own).*figure <= most;
  };
  return !(is_parents(&MemoryStatus::files) && is_parents(&MemoryStatus::tables) &&
           is_parents(&MemoryStatus::anonymous));
}

}  // namespace

std::optional<MemoryStatus> resident_in(pid_t pid) {
  MemoryStatus status = read_memory_status(Message("/proc/%d/status", pid).c_str());
  status.anonymous += status.swapped;
  return status.addresses > 0 ? std::optional(status) : std::nullopt;
}

std::optional<Proportional> proportional_in(pid_t pid) {
  Bytes all = 0, in_full = 0, swap = 0, shared = 0;
  std::optional<Bytes> anonymous;
  for_each_line_of(pid, "smaps_rollup", [&](std::string_view line) {
    all += size_after("Pss:", line);
    in_full += size_after("Anonymous:", line) + size_after("Swap:", line);
    swap += size_after("SwapPss:", line);
    shared += size_after("Pss_Shmem:", line);
    if (line.starts_with("Pss_Anon:")) anonymous = size_after("Pss_Anon:", line);
  });
  if (all == 0) return std::nullopt;
  // Before Linux 5.3 there is only the sum, libraries included.
  const Bytes own = anonymous ? *anonymous + swap : std::min(all + swap, in_full);
  return Proportional{own, excess(in_full, own), anonymous ? shared : excess(all + swap, own)};
}

std::optional<pid_t> parent_of(pid_t pid) {
  const auto birth = birth_of(pid);
  return birth && birth->parent != 0 ? std::optional(birth->parent) : std::nullopt;
}

std::optional<pid_t> forked_from(pid_t pid) {
  constexpr std::uint64_t kForkedWithoutExec = 0x40;
  std::optional<pid_t> parent;
  for_each_line_of(pid, "stat", [&](std::string_view line) {
    if (stat_field(line, 6).value_or(0) & kForkedWithoutExec) parent = stat_field(line, 1);
  });
  return parent;
}

std::uint64_t page_faults_in(pid_t pid) {
  std::uint64_t faults = 0;
  for_each_line_of(pid, "stat",
                   [&](std::string_view line) { faults += stat_field(line, 7).value_or(0); });
  return faults;
}

std::string name_of(pid_t pid) {
  std::string name;
  for_each_line_of(pid, "comm", [&](std::string_view line) { name = line; });
  for (char& letter : name) {
    if (letter < ' ' || letter > '~') letter = '?';
  }
  return name;
}

void send_signal(ProcessId process, int signal) {
  const auto birth = birth_of(process.pid);
  if (birth && birth->time == process.born_at) kill(process.pid, signal);
}

// Not /proc/PID/task/TID/children, which many kernels lack. Only new processes are read.
void Descendants::list_processes() {
  DIR* folder = opendir("/proc");
  if (!folder) return;
  std::map<pid_t, Entry> before = std::exchange(all_, {});
  while (const dirent* name = readdir(folder)) {
    const pid_t pid = std::atoi(name->d_name);
    if (pid <= 0) continue;
    auto known = before.extract(pid);
    if (!known || known.mapped().folder != name->d_ino) {
      const auto birth = birth_of(pid);
      if (!birth) continue;
      if (!known || known.mapped().born_at != birth->time) {
        all_.emplace(pid, Entry{name->d_ino, birth->parent, birth->time});
        continue;
      }
      known.mapped().folder = name->d_ino;
    }
    known.mapped().is_judged = false;
    all_.insert(std::move(known));
  }
  closedir(folder);
}

bool Descendants::descends(pid_t pid, const std::set<pid_t>& members) {
  Entry& entry = all_.at(pid);
  if (std::exchange(entry.is_judged, true)) return entry.descends;
  if (members.contains(pid)) return entry.descends = true;
  const auto parent = all_.find(entry.parent);
  if (parent != all_.end() && parent->second.born_at <= entry.born_at) {
    entry.descends = descends(entry.parent, members);
  }
  if (entry.descends && Clock::now() > entry.checked_at + 1s) {
    entry.has_other_budget = is_in_other_budget(pid);
    entry.checked_at = Clock::now();
  }
  return entry.descends = entry.descends && !entry.has_other_budget;
}

std::vector<ProcessId> Descendants::find(const std::set<pid_t>& members) {
  list_processes();
  std::vector<ProcessId> found;
  for (const auto& [pid, entry] : all_) {
    if (!descends(pid, members) || members.contains(pid)) continue;
    if (has_own_memory(pid, entry.parent)) found.push_back({pid, entry.born_at});
  }
  return found;
}

}  // namespace oversub::host
