// Setting up, allocating and freeing.
#include "gpu/managed/memory.h"

#include <bit>

#include "base/notice.h"
#include "gpu/managed/calls.h"
#include "gpu/managed/charges.h"

namespace oversub {
namespace {

using managed::Charges;

bool has(CUdevice device, CUdevice_attribute attribute) {
  int value = 0;
  OVERSUB_CU(cuDeviceGetAttribute, &value, attribute, device);
  return value != 0;
}

}  // namespace

ManagedMemory::ManagedMemory(const PagerOptions& options, const ManagedOptions& own, bool hooked)
    : is_hooked_(hooked), options_(options) {
  CUdevice device = 0;
  OVERSUB_CU(cuCtxGetCurrent, &context_);
  OVERSUB_CU(cuCtxGetDevice, &device);
  if (!has(device, CU_DEVICE_ATTRIBUTE_MANAGED_MEMORY)) {
    throw std::runtime_error("this GPU has no managed memory");
  }
  if (has(device, CU_DEVICE_ATTRIBUTE_CONCURRENT_MANAGED_ACCESS)) {
    prefetcher_.emplace(device);
  } else {
    const std::string problem =
        "managed memory cannot exceed this GPU's memory (as before Pascal, under WSL2 and on "
        "Jetson)";
    if (!own.asked_for) throw std::runtime_error(problem);
    alert(problem + ", and the CPU must not touch it while a kernel runs");
  }
  refresh_capacity();
}

void ManagedMemory::configure(const PagerOptions& options) {
  const InContext scope(context_);
  const Lock lock(mutex_);
  options_ = options;  // A smaller capacity is reached as pieces make way for others.
  refresh_capacity();
}

// The driver counts GPU memory that managed data has left as used until someone needs it, so a
// reading gives only bounds.
void ManagedMemory::refresh_capacity() {
  std::size_t unused = 0, total = 0;
  if (driver().cuMemGetInfo(&unused, &total) != CUDA_SUCCESS) return;
  if (!shares_gpu_) reach_ = std::clamp<Bytes>(reach_, unused, unused + steering_.allocated());

  const Bytes usual = automatic_headroom(total, reach_);
  const Bytes headroom = options_.device_headroom ? options_.device_headroom->of(total) : usual;
  const Bytes asked = options_.device_budget ? options_.device_budget->of(total) : total;
  const Bytes capacity = std::min(asked, excess(reach_, headroom));
  steering_.set_capacity(round_down(shares_gpu_ ? capacity / 2 : capacity, kGranule));
}

PagerStats ManagedMemory::stats() {
  const Lock lock(mutex_);
  const Traffic moved = prefetcher_ ? prefetcher_->traffic() : Traffic{};
  return {.device_used = steering_.on_device(),
          .device_peak = device_peak_,
          .device_limit = steering_.capacity(),
          .allocated = steering_.allocated(),
          .moved = moved,
          .spilled = moved.to_host > 0 || steering_.allocated() > steering_.capacity(),
          .stalled_seconds = seconds(stalled_)};
}

Bytes ManagedMemory::share_gpu() {
  const Lock lock(mutex_);
  if (std::exchange(shares_gpu_, true)) return steering_.capacity();
  refresh_capacity();
  if (prefetcher_) {
    carry_out(steering_.shrink());
    prefetcher_->finish();
  }
  // The pager goes by what is free, and only an allocation makes the driver let go.
  try {
    driver().cuMemRelease(Gpu().create(Tier::kDevice, steering_.capacity()));
  } catch (const std::runtime_error&) {
    // The pager then makes do with what is free, or says why it cannot.
  }
  return steering_.capacity();
}

CUdeviceptr ManagedMemory::allocate(Bytes size, bool overflows, std::optional<CUstream> stream) {
  if (const CUdeviceptr pooled = stream ? reuse(size, *stream) : 0) return pooled;

  Charges& charges = Charges::instance();
  const Bytes cost = Charges::cost_of(size);
  const Ledger& ledger = Ledger::instance();
  const Bytes reserve = overflows ? ledger.host.limit() / 4 : ledger.host_slack.load();
  trim_pool(ledger.host.limit() / 16, false);
  if (!charges.charge(cost, reserve)) {
    trim_pool(0, true);
    if (!(overflows ? charges.charge(cost, reserve) : charges.charge_making_room(cost))) return 0;
  }
  CUdeviceptr address = 0;
  if (const CUresult status = managed::allocate(&address, size); status != CUDA_SUCCESS) {
    charges.refund(cost);
    throw DriverError("cuMemAllocManaged", status);
  }
  charges.attach(address, {cost, context_});

  const Lock lock(mutex_);
  refresh_capacity();
  const Bytes usual = std::clamp(std::bit_floor(steering_.capacity() / 48), kGranule, 64 * kMiB);
  steering_.add({address, size}, options_.chunk_size.value_or(usual));
  // No call will bring it, and its first use would fault on every page.
  if (prefetcher_ && !follows_calls()) carry_out(steering_.fill({address, size}, !options_.moves));
  return address;
}

bool ManagedMemory::free(CUdeviceptr address) {
  const InContext scope(context_);
  forget(address);
  return Charges::instance().free(address);
}

void ManagedMemory::forget(CUdeviceptr address) {
  const Lock lock(mutex_);
  std::erase_if(pool_, [&](const Pooled& each) { return each.extent.address == address; });
  steering_.remove(address);
}

bool ManagedMemory::is_pooled(CUdeviceptr address) const {
  return std::ranges::any_of(pool_,
                             [&](const Pooled& each) { return each.extent.address == address; });
}

bool ManagedMemory::free_in_order(CUdeviceptr address, CUstream stream) {
  const auto whole = allocation_at(address);
  if (!whole || whole->address != address) return false;
  Event last_use = make_event();
  driver().cuEventRecord(last_use.get(), stream);
  const Lock lock(mutex_);
  if (is_pooled(address)) return false;
  pool_.push_back({*whole, stream, std::move(last_use)});
  return true;
}

CUdeviceptr ManagedMemory::reuse(Bytes size, CUstream stream) {
  Lock lock(mutex_);
  // Waiting for another stream's work would order what the program has left unordered.
  const auto found = std::ranges::find_if(pool_, [&](const Pooled& each) {
    return each.extent.size >= size && each.extent.size <= size + size / 4 &&
           ((each.stream == stream && stream != CU_STREAM_PER_THREAD) ||
            driver().cuEventQuery(each.last_use.get()) == CUDA_SUCCESS);
  });
  if (found == pool_.end()) return 0;
  const Pooled block = std::move(*found);
  pool_.erase(found);
  lock.unlock();
  managed::wait_in_stream(stream, block.last_use.get());  // Its handle may be a new stream's.
  return block.extent.address;
}

// Frees the oldest blocks until the pool holds `most` bytes or less.
void ManagedMemory::trim_pool(Bytes most, bool busy_too) {
  for (Lock lock(mutex_);; lock.lock()) {
    Bytes held = 0;
    for (const Pooled& each : pool_) held += each.extent.size;
    if (held <= most) return;
    if (!busy_too && driver().cuEventQuery(pool_.front().last_use.get()) != CUDA_SUCCESS) return;
    const Pooled block = std::move(pool_.front());
    pool_.erase(pool_.begin());
    steering_.remove(block.extent.address);
    lock.unlock();
    driver().cuEventSynchronize(block.last_use.get());
    Charges::instance().free(block.extent.address);
  }
}

std::optional<Extent> ManagedMemory::allocation_at(CUdeviceptr address) {
  const Lock lock(mutex_);
  return steering_.allocation_at(address);
}

}  // namespace oversub
