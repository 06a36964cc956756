#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "base/clock.h"
#include "gpu/pager/pager.h"
#include "intercept/activity.h"

namespace oversub::status {

// Samples this process, and remembers when each kind of progress was last seen. For one thread
// at a time.
class Reporter {
 public:
  Reporter();

  // Takes no lock.
  void sample_host();
  // Takes the pagers' locks, so it may block.
  void sample_gpus();

  // A JSON object. `asking_pager` says that `sample_gpus` comes next, and may not return.
  std::string report(bool asking_pager) const;

 private:
  void sample_calls();

  const std::string command_;
  const Instant started_ = Clock::now();
  Instant host_at_ = started_;
  Instant gpus_at_ = started_;

  PagerStats total_;
  std::string gpus_;
  bool has_failed_ = false;
  Instant moved_at_{};
  Instant stalled_since_{};

  double cpu_seconds_ = 0;
  double programs_cpu_seconds_ = 0;
  double paused_seconds_ = 0;
  Bytes disk_read_ = 0;
  Bytes disk_written_ = 0;
  Instant busy_at_ = started_;

  struct SeenCall {
    std::uint32_t left = 0;
    Instant inside_since{};
  };
  std::vector<SeenCall> seen_calls_{hook::g_call_activity.size()};
  std::uint64_t calls_ = 0;
  Instant called_at_{};
  const char* longest_call_ = "";
  Instant longest_call_since_{};
};

}  // namespace oversub::status
