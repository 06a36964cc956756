// Physical memory. Its bytes live in a memfd, so that, like a real GPU's memory and real HOST_NUMA
// handles, they are in no RSS until the CPU maps them.
#pragma once

#include <cstddef>
#include <cstdint>

#include "model/handles.h"

namespace sim {

constexpr int kHost = -1;      // In place of a device's ordinal.
constexpr int kUnplaced = -2;  // Imported memory, or managed, whose pages are counted one by one.
constexpr int kAnyNode = -1;

// Made and destroyed under the driver's lock.
class Physical : public Object {
 public:
  // Charges the location's capacity, and holds garbage.
  Physical(int location, size_t size, int node = kAnyNode);
  // Another process's, which is charged there. It takes over the open `file`.
  explicit Physical(int file);
  Physical(const Physical&) = delete;
  ~Physical() override;

  void read(size_t offset, void* data, size_t count) const;
  void write(size_t offset, const void* data, size_t count) const;
  void map_for_cpu(void* address, bool writable) const;
  // Anywhere, and all in RSS at once, as pinned memory is.
  void* map_resident() const;

  int file() const { return file_; }
  bool on_host() const { return location == kHost; }

  const int location;
  const size_t size;
  bool exportable = false;

 private:
  void fill_with_garbage();

  const int node_ = kAnyNode;
  int file_;
};

uint64_t free_bytes(int location);
// Of the handles that were made on one NUMA node. The nodes divide the host's capacity evenly.
uint64_t& bytes_on_node(int node);
void charge_physical(int location, int64_t bytes);

}  // namespace sim
