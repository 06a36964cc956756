#pragma once

#include <unistd.h>

#include <cstdint>
#include <optional>
#include <utility>

#include "common/bytes.h"
#include "driver/driver.h"

// CUDA's IPC handles cannot stand for mapped memory, so paged memory gets a handle of ours. Whoever
// opens it connects to the sender, names the array, and is passed each of its frames as a file.
namespace oversub::ipc {

struct Handle {
  static constexpr std::uint64_t kMagic = 0x6275'7372'6576'6f00;  // "\0oversub"
  static constexpr std::uint64_t kVersion = 1;

  // Nothing for a handle of the driver's.
  static std::optional<Handle> from(const CUipcMemHandle& bytes);
  CUipcMemHandle bytes() const;
  auto operator<=>(const Handle&) const = default;

  std::uint64_t magic = kMagic;
  std::uint64_t version = kVersion;
  std::uint64_t sender = 0;  // Random, and names its socket.
  std::uint64_t array = 0;
};

// Comes with the frame's file, unless `status` is a failure.
struct FrameMessage {
  std::int64_t status;
  Bytes array_size;
  Bytes frame_size;
};

class File {
 public:
  explicit File(int descriptor = -1) : descriptor_(descriptor) {}
  File(File&& other) noexcept : descriptor_(other.release()) {}
  ~File() {
    if (descriptor_ >= 0) close(descriptor_);
  }

  int get() const { return descriptor_; }
  int release() { return std::exchange(descriptor_, -1); }

 private:
  int descriptor_;
};

// The sockets are in the abstract namespace, so they leave nothing behind, and each end refuses any
// user but its own. All of these throw std::system_error, and none but `accept` waits for ever.
File listen_as(std::uint64_t sender);
File accept(int listener);
File connect_to(std::uint64_t sender);
void send(const File& socket, const void* message, std::size_t size, int file = -1);
// Gives the file that came with the message, if any.
File receive(const File& socket, void* message, std::size_t size);

}  // namespace oversub::ipc
