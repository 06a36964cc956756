#pragma once

#include "base/clock.h"
#include "host/watchdog/plan.h"

namespace oversub::host {

// The watchdog's rounds over the memory that libraries keep past malloc.
class LibraryMonitor {
 public:
  void follow(const State&);

 private:
  void keep_shared_copies_in_room(const State&);
  void publish_if_short(const State&);

  // Mapped pages of files, other than host arrays, with none of a shared copy's among them.
  Bytes other_file_pages_ = 0;
  Instant next_publication_;
};

}  // namespace oversub::host
