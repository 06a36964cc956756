#pragma once

#include <cstdint>
#include <optional>
#include <utility>

#include "base/bytes.h"
#include "base/descriptor.h"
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

// Each end refuses any user but its own. All of these throw std::system_error, and none but
// `accept` waits for ever.
Endpoint new_endpoint();
Descriptor listen_at(Endpoint);
// Nothing if the caller is another user.
std::optional<Descriptor> accept(int listener);
Descriptor connect_to(Endpoint);
void send(const Descriptor& socket, const void* message, std::size_t size, int file = -1);
// Gives the file that came with the message, if any.
Descriptor receive(const Descriptor& socket, void* message, std::size_t size);

// False once its file has been removed, as systemd does at a logout.
bool can_be_reached(Endpoint);
void remove(Endpoint);

}  // namespace oversub::ipc
