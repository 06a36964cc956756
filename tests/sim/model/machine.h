// With SIM_MACHINE set to a file's path, the processes that name it draw on the same devices.
#pragma once

#include <cstdint>

namespace sim {

void publish_device_use(int device, uint64_t bytes);
uint64_t device_use_of_others(int device);

}  // namespace sim
