#include "model/managed.h"

#include <utility>

#include "model/counters.h"
#include "model/memory.h"

namespace sim {
namespace {

// In the order in which they are reclaimed.
std::list<ManagedPage*>& frames_of(int device) {
  return immortal<std::map<int, std::list<ManagedPage*>>>()[device];
}

void copy_page_to_host(ManagedPage& page) {
  Counters& all = counters();
  if (!std::exchange(page.has_host_page, true)) all.managed_host_bytes += page.size;
  if (!std::exchange(page.on_host, true) && page.on_device) all.migrated_to_host += page.size;
}

void leave_device(int device, ManagedPage& page) {
  if (!std::exchange(page.on_device, false)) return;
  frames_of(device).splice(frames_of(device).begin(), frames_of(device), *page.frame);
}

void release_frame(int device, ManagedPage& page) {
  if (!page.frame) return;
  frames_of(device).erase(*std::exchange(page.frame, std::nullopt));
  charge_physical(device, -int64_t(page.size));
}

// Leaves it on the host if the GPU has no memory to reclaim.
void bring_to_device(int device, ManagedPage& page) {
  if (page.on_device) return;
  if (!page.frame && !reclaim_managed(device, page.size)) return copy_page_to_host(page);
  release_frame(device, page);
  charge_physical(device, page.size);
  page.frame = frames_of(device).insert(frames_of(device).end(), &page);
  if (page.on_host) counters().migrated_to_device += page.size;
  page.on_device = true;
  page.on_host &= page.read_mostly;
}

}  // namespace

bool reclaim_managed(int device, size_t size) {
  while (free_bytes(device) < size) {
    if (frames_of(device).empty()) return false;
    ManagedPage& page = *frames_of(device).front();
    if (page.on_device) {
      counters().driver_evicted += page.size;
      copy_page_to_host(page);
      page.on_device = false;
    }
    release_frame(device, page);
  }
  return true;
}

Managed::Managed(int where, size_t size) : device(where), size_(size) {
  for (size_t offset = 0; offset < size; offset += kGranularity) {
    pages_.push_back({std::min(kGranularity, size - offset)});
  }
  Counters& all = counters();
  all.managed_peak = std::max(all.managed_peak, all.managed_bytes += size);
}

Managed::~Managed() {
  for (ManagedPage& page : pages_) {
    release_frame(device, page);
    if (page.has_host_page) counters().managed_host_bytes -= page.size;
  }
  counters().managed_bytes -= size_;
}

std::span<ManagedPage> Managed::pages(size_t offset, size_t size) {
  size_t first = offset / kGranularity;
  return std::span(pages_).subspan(first, (offset + size - 1) / kGranularity - first + 1);
}

bool Managed::touch(size_t offset, bool writes) {
  ManagedPage& page = pages_[offset / kGranularity];
  bool stays = page.preferred == kHost || (page.accessed_by_device && page.on_host);
  if (!page.on_device && stays && !page.read_mostly) {
    copy_page_to_host(page);
  } else if (!page.on_device) {
    ++counters().managed_faults;
    bring_to_device(device, page);
  }
  if (writes && page.on_device && std::exchange(page.on_host, false)) ++counters().managed_faults;
  return !page.on_device;
}

void Managed::prefetch(size_t offset, size_t size, int location) {
  for (ManagedPage& page : pages(offset, size)) {
    if (location != kHost) {
      bring_to_device(device, page);
    } else {
      copy_page_to_host(page);
      if (!page.read_mostly) leave_device(device, page);
    }
  }
}

void Managed::advise(size_t offset, size_t size, CUmem_advise advice, int location) {
  for (ManagedPage& page : pages(offset, size)) {
    switch (advice) {
      case CU_MEM_ADVISE_SET_READ_MOSTLY:
        page.read_mostly = true;
        break;
      case CU_MEM_ADVISE_UNSET_READ_MOSTLY:
        page.read_mostly = false;
        // Without a preferred place the survivor is arbitrary.
        if (page.on_device && page.on_host && page.preferred == kHost) leave_device(device, page);
        page.on_host &= !page.on_device;
        break;
      case CU_MEM_ADVISE_SET_PREFERRED_LOCATION:
        page.preferred = location;
        break;
      case CU_MEM_ADVISE_UNSET_PREFERRED_LOCATION:
        page.preferred.reset();
        break;
      case CU_MEM_ADVISE_SET_ACCESSED_BY:
      case CU_MEM_ADVISE_UNSET_ACCESSED_BY:
        if (location == device) page.accessed_by_device = advice == CU_MEM_ADVISE_SET_ACCESSED_BY;
        break;
      default:
        throw Error{CUDA_ERROR_INVALID_VALUE};
    }
  }
}

}  // namespace sim
