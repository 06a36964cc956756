#pragma once

#include <cuda.h>

#include <deque>
#include <map>
#include <memory>
#include <mutex>
#include <vector>

#include "base/bytes.h"
#include "entry/replay/fibers.h"

// A GPU, its bus and a disk, which hold no bytes and only take time.
namespace oversub::replay {

// oversub/tools/tune/speeds.py describes these, and has their values. Rates are in bytes a second.
struct Costs {
  double bus, bus_both_ways, kernel_one_way, kernel_both_ways, gpu_memory, pinning, disk_read,
      disk_write;
  double host_mapping, cpu_mapping;
  Duration map, map_under_load, unmap, time_slice, driver_lock, paging_call, wake_up,
      transfer_start;
};

// Serves one request at a time, in order.
class Link {
 public:
  // Books it, and gives the time at which it will have served this.
  Instant book(Duration span) { return free_at_ = next_start() + span; }
  Instant next_start() const { return std::max(free_at_, fibers::now()); }
  bool is_busy_at(Instant time) const { return free_at_ > time; }

 private:
  Instant free_at_{};
};

// Physical memory. Its contents are a number, which changes when anything writes to it.
struct Memory {
  bool on_host = false;
  std::uint64_t contents = 0;
};

// What some work does to a range of addresses.
struct Touch {
  CUdeviceptr address;
  Bytes size;
  // The bytes that would cross the bus, were all of the range in host memory.
  Bytes read;
  Bytes written;
};

class WorkQueue {
 public:
  WorkQueue();

  void add(std::function<void()> work);
  std::uint64_t added() const { return added_; }
  bool has_done(std::uint64_t count) const { return done_ >= count; }
  void await(std::uint64_t count);
  // When it had done so much.
  Instant done_at(std::uint64_t count) const { return done_at_[count]; }

 private:
  std::deque<std::function<void()>> work_;
  std::uint64_t added_ = 0;
  std::uint64_t done_ = 0;
  std::deque<Instant> done_at_{Instant{}};
};

// Each call returns when the machine has done it.
class Machine {
 public:
  Costs costs{};

  std::shared_ptr<Memory> create(bool on_host, Bytes size);
  void map(CUdeviceptr address, Bytes size, std::shared_ptr<Memory> memory);
  void grant_access(CUdeviceptr address, bool to_cpu);
  void unmap(CUdeviceptr address);
  // Null if nothing is mapped there.
  Memory* memory_at(CUdeviceptr address);

  // A kernel, which takes so long with all its operands on the GPU.
  void compute(Duration resident, const std::vector<Touch>& touches);
  // An address that is not mapped stands for the program's own host memory.
  void copy(CUdeviceptr target, CUdeviceptr source, Bytes size);
  // A call of the program's has to wait for the driver's lock, which a remap holds for a time.
  void submit();

  void write_file(Bytes offset, CUdeviceptr source, Bytes size);
  void read_file(Bytes offset, CUdeviceptr target, Bytes size);

  Bytes read_over_the_bus() const { return read_over_the_bus_; }
  Bytes largest_frame() const { return largest_frame_; }

 private:
  struct Mapping {
    Bytes size;
    std::shared_ptr<Memory> memory;
    bool for_cpu = false;
  };

  // Calls `visit(memory, bytes)` for each mapping in the range.
  template <class Visit>
  void for_each_part(CUdeviceptr address, Bytes size, Visit visit);
  void carry(Bytes inbound, Bytes outbound, double share);
  void change_page_tables(const Mapping& mapping, Duration usual, double host_share);

  std::map<CUdeviceptr, Mapping> mappings_;
  std::map<Bytes, std::uint64_t> file_;  // The contents of each block.
  std::uint64_t writes_ = 0;
  Bytes read_over_the_bus_ = 0;
  Bytes largest_frame_ = 0;
  int copies_to_host_ = 0;
  std::mutex remapping_;  // The driver makes one change to its memory at a time.
  Instant locked_until_{};
  Link inbound_, outbound_, disk_;
};

Machine& machine();

inline Duration time_for(double bytes, double rate) {
  return std::chrono::duration_cast<Duration>(std::chrono::duration<double>(bytes / rate));
}

}  // namespace oversub::replay
