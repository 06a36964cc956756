#pragma once

#include <atomic>

#include "base/bytes.h"
#include "base/wakeup.h"

namespace oversub::host {

// What the kernel says that this process holds.
struct Footprint {
  // Counts against the budget: anonymous, shared and the driver's pages, page tables and swap.
  Bytes held = 0;
  // Parts of that, which other processes may hold too. The first includes the second.
  Bytes anonymous = 0;
  Bytes swapped = 0;
  Bytes shared = 0;
  // Mapped pages of ordinary files: libraries, the program's own maps, and host arrays.
  Bytes file_pages = 0;
};

bool has_gpu_driver();

// Thread-safe; takes no lock and allocates nothing.
class FootprintMeter {
 public:
  // About 10 µs.
  Footprint read();

  // The GPU driver's pinned pages hide among the file pages, and only smaps tells them apart, which
  // takes milliseconds. This reads it if the file pages have changed by more than `change`.
  void recount_driver_pages(Bytes change);

  // A forked child has none of the driver's pages.
  void forget_driver_pages() { driver_ = managed_ = file_rss_at_recount_ = has_context_ = false; }

 private:
  std::atomic<Bytes> shared_{0};
  std::atomic<Bytes> driver_{0};
  std::atomic<Bytes> managed_{0};  // Mapped, and charged already.
  std::atomic<bool> has_context_{false};
  std::atomic<Bytes> file_rss_{0};
  std::atomic<Bytes> file_rss_at_recount_{0};
};

}  // namespace oversub::host
