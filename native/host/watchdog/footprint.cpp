#include "host/watchdog/footprint.h"

#include <algorithm>

#include "base/proc_file.h"
#include "budget/ledger.h"

namespace oversub::host {
namespace {

// What the GPU's driver takes in the kernel shows in no figure of the process's. By the fall in
// MemAvailable, with driver 580, it is this and 1/128 of what is pinned.
constexpr Bytes kKernelsPartOfContext = 112 * kMiB;

// Up to `doubtful` bytes of the reading may be the pager's chunks, which are charged already.
// Whether they are depends on the driver, so the figure changes only as far as it surely has.
Bytes settle(std::atomic<Bytes>& figure, Bytes reading, Bytes doubtful) {
  return figure = std::clamp<Bytes>(figure, excess(reading, doubtful), reading);
}

// Runs `read`, and returns how much the pager had mapped for the CPU meanwhile.
template <class Read>
Bytes cpu_mapped_during(Read read) {
  const Bytes before = Ledger::instance().host_cpu_mapped;
  read();
  return std::max<Bytes>(before, Ledger::instance().host_cpu_mapped);
}

}  // namespace

bool has_gpu_driver() {
  return access("/dev/nvidiactl", F_OK) == 0 || access("/dev/dxg", F_OK) == 0;
}

Footprint FootprintMeter::read() {
  MemoryStatus own;
  const Bytes frames_before = Ledger::instance().host_in_rss;
  const Bytes doubtful = cpu_mapped_during([&] { own = read_memory_status(); });
  file_rss_ = own.files;
  const Bytes frames = std::max<Bytes>(frames_before, Ledger::instance().host_in_rss);
  const Bytes anonymous = excess(own.resident, own.files + own.shared + frames);
  const Bytes driver = std::min<Bytes>(driver_, own.files);
  const Bytes shared = settle(shared_, own.shared, doubtful);
  const Bytes in_kernel =
      has_context_ ? kKernelsPartOfContext + Ledger::instance().host.charged() / 128 : 0;
  return {.held = anonymous + shared + driver + in_kernel + own.tables + own.swapped,
          .anonymous = anonymous + own.swapped,
          .swapped = own.swapped,
          .shared = shared,
          .file_pages = excess(own.files - driver, managed_)};
}

void FootprintMeter::recount_driver_pages(Bytes change) {
  const Bytes now = file_rss_, then = file_rss_at_recount_;
  if (std::max(now, then) - std::min(now, then) <= change) return;
  file_rss_at_recount_ = now;
  const Bytes charged = Ledger::instance().host_managed;
  if (!has_gpu_driver()) return;

  Bytes pinned = 0, managed = 0;
  bool has_context = false;
  const Bytes doubtful = cpu_mapped_during([&] {
    bool of_driver = false, of_managed = false;
    for_each_line("/proc/thread-self/smaps", [&](std::string_view line) {
      if (line.find(" /dev/nvidia") != line.npos) of_driver = true;
      if (line.ends_with(" /dev/nvidia-uvm")) has_context = of_managed = true;
      if (auto size = number_after("Rss:", line)) {
        if (of_driver) pinned += *size * kKiB;
        if (of_managed) managed += *size * kKiB;
        of_driver = of_managed = false;
      }
    });
  });
  managed = std::min(managed, std::max<Bytes>(charged, Ledger::instance().host_managed));
  managed_ = managed;
  has_context_ = has_context;
  settle(driver_, pinned - managed, doubtful);
}

}  // namespace oversub::host
