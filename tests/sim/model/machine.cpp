#include "model/machine.h"

#include <fcntl.h>
#include <unistd.h>

#include <cstdlib>

#include "model/options.h"

namespace sim {
namespace {

// A row for each process, which is its own for as long as it holds the lock on that row's number.
constexpr int kMachineRows = 16, kMachineColumns = 64;

struct flock lock_on_row(int row) { return {.l_type = F_WRLCK, .l_start = row, .l_len = 1}; }

off_t cell_of(int row, int device) { return (row * kMachineColumns + device) * sizeof(uint64_t); }

struct MachineFile {
  MachineFile() {
    const char* path = std::getenv("SIM_MACHINE");
    if (!path || *path != '/') return;
    fd = open(path, O_RDWR | O_CREAT | O_CLOEXEC, 0600);
    for (; row < kMachineRows; ++row) {
      if (struct flock lock = lock_on_row(row); fcntl(fd, F_SETLK, &lock) == 0) break;
    }
    const uint64_t zeroes[kMachineColumns] = {};
    if (row == kMachineRows || pwrite(fd, zeroes, sizeof zeroes, cell_of(row, 0)) < 0) {
      reject_variable("SIM_MACHINE");
    }
  }

  int fd = -1;
  int row = 0;
};

const MachineFile& machine_file() {
  static const MachineFile file;
  return file;
}

}  // namespace

void publish_device_use(int device, uint64_t bytes) {
  const auto [fd, row] = machine_file();
  if (fd >= 0 && pwrite(fd, &bytes, sizeof bytes, cell_of(row, device)) < 0) std::abort();
}

uint64_t device_use_of_others(int device) {
  const int fd = machine_file().fd;
  uint64_t total = 0;
  for (int row = 0; fd >= 0 && row < kMachineRows; ++row) {
    struct flock lock = lock_on_row(row);
    uint64_t bytes = 0;
    if (fcntl(fd, F_GETLK, &lock) == 0 && lock.l_type != F_UNLCK &&
        pread(fd, &bytes, sizeof bytes, cell_of(row, device)) > 0) {
      total += bytes;
    }
  }
  return total;
}

}  // namespace sim
