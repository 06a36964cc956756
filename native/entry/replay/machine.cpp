#include "entry/replay/machine.h"

#include <cmath>

#include "gpu/tiers/gpu.h"

namespace oversub::replay {
namespace {

// Those who share the bus take turns of this size.
constexpr Bytes kSlice = 8 * kMiB;
// What unmapping host memory costs, as a share of what mapping it does.
constexpr double kUnmappingShare = 0.18;

}  // namespace

WorkQueue::WorkQueue() {
  fibers::spawn([this] {
    while (true) {
      while (work_.empty()) fibers::wait(&work_);
      work_.front()();
      work_.pop_front();
      ++done_;
      done_at_.push_back(fibers::now());
      fibers::wake_all(&done_);
    }
  });
}

void WorkQueue::add(std::function<void()> work) {
  work_.push_back(std::move(work));
  ++added_;
  fibers::wake_all(&work_);
}

void WorkQueue::await(std::uint64_t count) {
  while (!has_done(count)) fibers::wait(&done_);
}

Machine& machine() {
  static Machine& instance = *new Machine;
  return instance;
}

std::shared_ptr<Memory> Machine::create(bool on_host, Bytes size) {
  largest_frame_ = std::max(largest_frame_, size);
  const std::lock_guard lock(remapping_);
  fibers::sleep_for(on_host ? time_for(size, costs.pinning) : costs.map);
  return std::make_shared<Memory>(Memory{on_host, ++writes_});
}

void Machine::map(CUdeviceptr address, Bytes size, std::shared_ptr<Memory> memory) {
  mappings_[address] = {size, std::move(memory)};
}

void Machine::grant_access(CUdeviceptr address, bool to_cpu) {
  Mapping& mapping = mappings_.at(address);
  mapping.for_cpu = to_cpu;
  const std::lock_guard lock(remapping_);
  // The new entries are written by the engine that copies to the host.
  const Instant end_of_slice = fibers::now() + costs.time_slice;
  while (!to_cpu && copies_to_host_ > 0 && fibers::wait(&copies_to_host_, end_of_slice)) {
  }
  change_page_tables(mapping, inbound_.is_busy_at(fibers::now()) ? costs.map_under_load : costs.map,
                     1);
}

void Machine::unmap(CUdeviceptr address) {
  const std::lock_guard lock(remapping_);
  change_page_tables(mappings_.at(address), costs.unmap, kUnmappingShare);
  mappings_.erase(address);
}

void Machine::change_page_tables(const Mapping& mapping, Duration usual, double host_share) {
  Duration span = usual;
  if (mapping.memory->on_host) span += time_for(mapping.size * host_share, costs.host_mapping);
  if (mapping.for_cpu) span = time_for(mapping.size, costs.cpu_mapping);
  locked_until_ = fibers::now() + std::min(span, costs.driver_lock);
  fibers::sleep_for(span);
}

Memory* Machine::memory_at(CUdeviceptr address) {
  Memory* found = nullptr;
  for_each_part(address, 1, [&](Memory& memory, Bytes) { found = &memory; });
  return found;
}

template <class Visit>
void Machine::for_each_part(CUdeviceptr address, Bytes size, Visit visit) {
  auto each = mappings_.upper_bound(address);
  if (each != mappings_.begin()) --each;
  for (; each != mappings_.end() && each->first < address + size; ++each) {
    const Bytes overlap = excess(std::min(each->first + each->second.size, address + size),
                                 std::max(each->first, address));
    if (overlap > 0) visit(*each->second.memory, overlap);
  }
}

// The share is how much of the bus's speed this kind of traffic reaches.
void Machine::carry(Bytes inbound, Bytes outbound, double share) {
  const Bytes slices = (std::max(inbound, outbound) + kSlice - 1) / kSlice;
  const auto book = [&](Link& link, const Link& opposite, Bytes bytes) {
    if (bytes == 0) return fibers::now();
    const bool both_ways = (inbound > 0 && outbound > 0) || opposite.is_busy_at(link.next_start());
    const double rate = std::min(costs.bus * share, both_ways ? costs.bus_both_ways : costs.bus);
    return link.book(time_for(static_cast<double>(bytes) / slices, rate));
  };
  for (Bytes slice = 0; slice < slices; ++slice) {
    const Instant arrived = book(inbound_, outbound_, inbound);
    fibers::sleep_until(std::max(arrived, book(outbound_, inbound_, outbound)));
  }
}

void Machine::compute(Duration resident, const std::vector<Touch>& touches) {
  const Instant end = fibers::now() + resident;
  Bytes read = 0, written = 0;
  for (const Touch& touch : touches) {
    for_each_part(touch.address, touch.size, [&](Memory& memory, Bytes bytes) {
      if (touch.written > 0) memory.contents = ++writes_;
      if (!memory.on_host) return;
      const double share = static_cast<double>(bytes) / touch.size;
      read += static_cast<Bytes>(touch.read * share);
      written += static_cast<Bytes>(touch.written * share);
    });
  }
  read_over_the_bus_ += read;
  const double both_ways = std::min(read, written) / std::max<double>(std::max(read, written), 1);
  carry(read, written, std::lerp(costs.kernel_one_way, costs.kernel_both_ways, both_ways));
  fibers::sleep_until(end);
}

void Machine::copy(CUdeviceptr target, CUdeviceptr source, Bytes size) {
  const Instant end = fibers::now() + time_for(2 * size, costs.gpu_memory);
  Bytes inbound = size, outbound = size;
  std::uint64_t contents = ++writes_;
  for_each_part(source, size, [&](Memory& memory, Bytes bytes) {
    if (!memory.on_host) inbound -= bytes;
    if (bytes == size) contents = memory.contents;
  });
  for_each_part(target, size, [&](Memory& memory, Bytes bytes) {
    if (!memory.on_host) outbound -= bytes;
    memory.contents = contents;
  });
  copies_to_host_ += outbound > 0;
  if (inbound + outbound > 0) fibers::sleep_for(costs.transfer_start);
  carry(inbound, outbound, 1);
  copies_to_host_ -= outbound > 0;
  fibers::wake_all(&copies_to_host_);
  fibers::sleep_until(end);
}

void Machine::submit() {
  if (fibers::now() < locked_until_) fibers::sleep_until(locked_until_);
}

void Machine::write_file(Bytes offset, CUdeviceptr source, Bytes size) {
  for (Bytes done = 0; done < size; done += kGranule) {
    file_[offset + done] = memory_at(source)->contents;
  }
  fibers::sleep_until(disk_.book(time_for(size, costs.disk_write)));
}

void Machine::read_file(Bytes offset, CUdeviceptr target, Bytes size) {
  memory_at(target)->contents = file_.at(offset);
  fibers::sleep_until(disk_.book(time_for(size, costs.disk_read)));
}

}  // namespace oversub::replay
