#include "model/physical.h"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <random>
#include <vector>

#include "model/counters.h"
#include "model/machine.h"
#include "model/managed.h"
#include "model/options.h"

namespace sim {
namespace {

void check_system(bool succeeded, const char* what) {
  if (succeeded) return;
  std::perror(("simulated driver: " + std::string(what)).c_str());
  std::abort();
}

uint64_t& used_bytes(int location) { return immortal<std::map<int, uint64_t>>()[location]; }

struct Garbage : std::vector<uint64_t> {
  static constexpr size_t kBlock = 256 << 10, kShifts = 1024;
  Garbage() : vector(kBlock / sizeof(uint64_t) + kShifts) {
    std::generate(begin(), end(), std::mt19937_64(options().seed));
  }
};

}  // namespace

void charge_physical(int location, int64_t bytes) {
  if (location == kUnplaced) return;
  used_bytes(location) += bytes;
  if (location != kHost) publish_device_use(location, used_bytes(location));
  Counters& all = counters();
  (location == kHost ? all.host_bytes : all.device_bytes) += bytes;
  all.host_peak = std::max(all.host_peak, all.host_bytes);
  all.device_peak = std::max(all.device_peak, all.device_bytes);
}

uint64_t free_bytes(int location) {
  uint64_t capacity = location == kHost ? options().host_memory : options().device_memory;
  const uint64_t others = location == kHost ? 0 : device_use_of_others(location);
  return capacity - std::min(capacity, used_bytes(location) + others);
}

uint64_t& bytes_on_node(int node) {
  struct Nodes : std::map<int, uint64_t> {};
  return immortal<Nodes>()[node];
}

Physical::Physical(int where, size_t bytes, int node) : location(where), size(bytes), node_(node) {
  require(node == kAnyNode ||
              bytes_on_node(node) + size <= options().host_memory / options().numa_nodes,
          CUDA_ERROR_OUT_OF_MEMORY);
  require(location == kUnplaced || reclaim_managed(location, size), CUDA_ERROR_OUT_OF_MEMORY);
  file_ = memfd_create(on_host() ? "sim-host" : "sim-device", MFD_CLOEXEC);
  check_system(file_ >= 0, "memfd_create");
  charge_physical(location, size);
  if (node != kAnyNode) bytes_on_node(node) += size;
  fill_with_garbage();
}

Physical::Physical(int file) : location(kUnplaced), size(lseek(file, 0, SEEK_END)), file_(file) {}

Physical::~Physical() {
  close(file_);
  charge_physical(location, -int64_t(size));
  if (node_ != kAnyNode) bytes_on_node(node_) -= size;
}

void Physical::fill_with_garbage() {
  static size_t made;
  const uint64_t* garbage = immortal<Garbage>().data() + made++ % Garbage::kShifts;
  Unlocked unlocked;
  for (size_t offset = 0; offset < size; offset += Garbage::kBlock) {
    write(offset, garbage, std::min(Garbage::kBlock, size - offset));
  }
}

void Physical::read(size_t offset, void* data, size_t count) const {
  check_system(pread(file_, data, count, offset) == ssize_t(count), "pread");
}

void Physical::write(size_t offset, const void* data, size_t count) const {
  check_system(pwrite(file_, data, count, offset) == ssize_t(count), "pwrite");
}

void Physical::map_for_cpu(void* address, bool writable) const {
  const int protection = PROT_READ | (writable ? PROT_WRITE : 0);
  check_system(mmap(address, size, protection, MAP_SHARED | MAP_FIXED, file_, 0) != MAP_FAILED,
               "mmap");
}

void* Physical::map_resident() const {
  void* mapped = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_POPULATE, file_, 0);
  check_system(mapped != MAP_FAILED, "mmap");
  return mapped;
}

}  // namespace sim
