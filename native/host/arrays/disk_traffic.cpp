#include "host/arrays/disk_traffic.h"

#include <sys/resource.h>

#include <algorithm>
#include <atomic>

namespace oversub::host {
namespace {

constinit std::atomic<Bytes> g_read{0}, g_written{0};
constinit std::atomic<Bytes> g_read_reported{0}, g_written_reported{0};

Bytes charged(long rusage::* blocks) {
  rusage usage{};
  getrusage(RUSAGE_SELF, &usage);
  return Bytes{512} * (usage.*blocks);
}

void add_within(std::atomic<Bytes>& total, Bytes bytes, long rusage::* blocks) {
  if (bytes > 0) total = std::min(total + bytes, charged(blocks));
}

}  // namespace

DiskTraffic disk_traffic() { return {g_read, g_written}; }

DiskTraffic take_unreported_traffic() {
  const auto take = [](Bytes total, std::atomic<Bytes>& reported) {
    Bytes before = reported;
    while (before < total && !reported.compare_exchange_weak(before, total)) continue;
    return excess(total, before);
  };
  return {take(g_read, g_read_reported), take(g_written, g_written_reported)};
}

Bytes bytes_read_by_process() { return charged(&rusage::ru_inblock); }

void note_read(Bytes at_most) { add_within(g_read, at_most, &rusage::ru_inblock); }

void note_written(Bytes at_most) { add_within(g_written, at_most, &rusage::ru_oublock); }

void forget_disk_traffic_after_fork() {
  g_read = g_written = g_read_reported = g_written_reported = 0;
}

}  // namespace oversub::host
