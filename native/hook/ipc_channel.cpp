#include "hook/ipc_channel.h"

#include <sys/socket.h>
#include <sys/un.h>

#include <cinttypes>
#include <cstdio>
#include <cstring>
#include <system_error>

namespace oversub::ipc {
namespace {

// The other process may have been stopped.
constexpr timeval kTimeout{30, 0};

[[noreturn]] void fail(const char* action, int error = errno) {
  throw std::system_error(error == EAGAIN ? ETIMEDOUT : error, std::generic_category(), action);
}

template <class Call>
auto uninterrupted(const char* action, Call call) {
  while (true) {
    if (const auto result = call(); result >= 0) return result;
    if (errno != EINTR) fail(action);
  }
}

struct Address {
  explicit Address(std::uint64_t sender) {
    length =
        offsetof(sockaddr_un, sun_path) + 1 +
        std::snprintf(name.sun_path + 1, sizeof name.sun_path - 1, "oversub-%016" PRIx64, sender);
  }
  const sockaddr* get() const { return reinterpret_cast<const sockaddr*>(&name); }

  sockaddr_un name{.sun_family = AF_UNIX};
  socklen_t length;
};

File new_socket() {
  return File(
      uninterrupted("socket", [] { return socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0); }));
}

void limit_waits(const File& socket) {
  for (const int option : {SO_RCVTIMEO, SO_SNDTIMEO}) {
    setsockopt(socket.get(), SOL_SOCKET, option, &kTimeout, sizeof kTimeout);
  }
}

void require_same_user(const File& socket) {
  ucred other{};
  socklen_t size = sizeof other;
  if (getsockopt(socket.get(), SOL_SOCKET, SO_PEERCRED, &other, &size) != 0) fail("getsockopt");
  if (other.uid != geteuid()) fail("the other process is another user's", EACCES);
}

// One message, with room for one file.
struct Packet {
  Packet(const void* message, std::size_t size) : body{const_cast<void*>(message), size} {}

  iovec body;
  alignas(cmsghdr) char control[CMSG_SPACE(sizeof(int))]{};
  msghdr header{
      .msg_iov = &body, .msg_iovlen = 1, .msg_control = control, .msg_controllen = sizeof control};
};

}  // namespace

std::optional<Handle> Handle::from(const CUipcMemHandle& bytes) {
  Handle handle;
  std::memcpy(static_cast<void*>(&handle), bytes.reserved, sizeof handle);
  return handle.magic == kMagic ? std::optional(handle) : std::nullopt;
}

CUipcMemHandle Handle::bytes() const {
  CUipcMemHandle result{};
  std::memcpy(result.reserved, this, sizeof *this);
  return result;
}

File listen_as(std::uint64_t sender) {
  File socket = new_socket();
  const Address address(sender);
  if (bind(socket.get(), address.get(), address.length) != 0) fail("bind");
  if (listen(socket.get(), SOMAXCONN) != 0) fail("listen");
  return socket;
}

File accept(int listener) {
  File socket(
      uninterrupted("accept", [&] { return accept4(listener, nullptr, nullptr, SOCK_CLOEXEC); }));
  require_same_user(socket);
  limit_waits(socket);
  return socket;
}

File connect_to(std::uint64_t sender) {
  File socket = new_socket();
  const Address address(sender);
  limit_waits(socket);
  uninterrupted("connect", [&] { return connect(socket.get(), address.get(), address.length); });
  require_same_user(socket);
  return socket;
}

void send(const File& socket, const void* message, std::size_t size, int file) {
  Packet packet(message, size);
  cmsghdr* rights = CMSG_FIRSTHDR(&packet.header);
  *rights = {.cmsg_len = CMSG_LEN(sizeof file), .cmsg_level = SOL_SOCKET, .cmsg_type = SCM_RIGHTS};
  std::memcpy(CMSG_DATA(rights), &file, sizeof file);
  if (file < 0) packet.header.msg_controllen = 0;
  uninterrupted("send", [&] { return sendmsg(socket.get(), &packet.header, MSG_NOSIGNAL); });
}

File receive(const File& socket, void* message, std::size_t size) {
  Packet packet(message, size);
  const std::size_t received = uninterrupted(
      "receive", [&] { return recvmsg(socket.get(), &packet.header, MSG_CMSG_CLOEXEC); });
  int descriptor = -1;
  if (const cmsghdr* rights = CMSG_FIRSTHDR(&packet.header);
      rights && rights->cmsg_type == SCM_RIGHTS) {
    std::memcpy(&descriptor, CMSG_DATA(rights), sizeof descriptor);
  }
  File file(descriptor);
  if (packet.header.msg_flags & MSG_CTRUNC) fail("receive", EMFILE);
  if (received != size) fail("receive", ECONNRESET);
  return file;
}

}  // namespace oversub::ipc
