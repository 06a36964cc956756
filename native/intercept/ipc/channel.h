#pragma once

#include <unistd.h>

#include <cstdint>
#include <optional>
#include <utility>

#include "base/bytes.h"
#include "driver/driver.h"

// CUDA's IPC handles cannot stand for mapped memory, so paged memory gets a handle of ours. Whoever
// opens it connects to the sender, names the array, and is passed each of its frames as a file.
namespace oversub::ipc {

// Names a sender's socket. That is in the user's private folder, where nobody else can connect, or
// for want of one in the abstract namespace.
struct Endpoint {
  auto operator<=>(const Endpoint&) const = default;

  std::uint64_t name = 0;  // Random.
  std::uint64_t is_abstract = false;
};

struct Handle {
  static constexpr std::uint64_t kMagic = 0x6275'7372'6576'6f00;  // "\0oversub"
  static constexpr std::uint64_t kVersion = 2;

  // Nothing for a handle of the driver's.
  static std::optional<Handle> from(const CUipcMemHandle& bytes);
  CUipcMemHandle bytes() const;
  auto operator<=>(const Handle&) const = default;

  std::uint64_t magic = kMagic;
  std::uint64_t version = kVersion;
  Endpoint sender;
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

// Each end refuses any user but its own. All of these throw std::system_error, and none but
// `accept` waits for ever.
Endpoint new_endpoint();
File listen_at(Endpoint);
// Nothing if the caller is another user.
std::optional<File> accept(int listener);
File connect_to(Endpoint);
void send(const File& socket, const void* message, std::size_t size, int file = -1);
// Gives the file that came with the message, if any.
File receive(const File& socket, void* message, std::size_t size);

// False once its file has been removed, as systemd does at a logout.
bool can_be_reached(Endpoint);
void remove(Endpoint);

}  // namespace oversub::ipc
