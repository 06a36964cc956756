// Managed memory: where each 2 MiB page is, and what moves it. The bytes stay in one place, which
// the CPU has mapped, so what the CPU touches is right but does not migrate.
#pragma once

#include <cstdint>
#include <list>
#include <optional>
#include <span>
#include <vector>

#include "model/abi.h"

namespace sim {

struct ManagedPage {
  size_t size;
  bool on_device = false, on_host = false;  // Where there is a good copy; read-mostly allows both.
  bool has_host_page = false;               // Kept until the free, wherever the data goes.
  // GPU memory stays taken after the data has left, and is then the first to be reclaimed.
  std::optional<std::list<ManagedPage*>::iterator> frame;
  bool read_mostly = false, accessed_by_device = false;
  std::optional<int> preferred;
};

// One allocation. Used under the driver's lock.
class Managed {
 public:
  Managed(int device, size_t size);
  Managed(const Managed&) = delete;
  ~Managed();

  std::span<ManagedPage> pages(size_t offset, size_t size);
  // An access by the GPU, within one page. Returns whether it goes over the bus.
  bool touch(size_t offset, bool writes);
  void prefetch(size_t offset, size_t size, int location);
  void advise(size_t offset, size_t size, CUmem_advise advice, int location);

  const int device;

 private:
  const size_t size_;
  std::vector<ManagedPage> pages_;
};

// Evicts managed pages, those that came longest ago first, until `size` is free. False if too few.
bool reclaim_managed(int device, size_t size);

}  // namespace sim
