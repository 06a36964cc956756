#include "intercept/ipc/channel.h"

#include <fcntl.h>
#include <sys/socket.h>
#include <sys/un.h>

#include <cstdio>
#include <cstring>
#include <filesystem>
#include <random>
#include <system_error>

#include "base/own_threads.h"
#include "budget/members.h"
#include "budget/process_table.h"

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

constexpr std::string_view kSuffix = ".ipc";

std::string folder_for_sockets() { return private_folder_of(budget_path()); }

std::string file_name(Endpoint endpoint) {
  return "oversub-" + std::to_string(endpoint.name) + std::string(kSuffix);
}

std::string path_of(Endpoint endpoint) { return folder_for_sockets() + "/" + file_name(endpoint); }

// An address holds only 107 bytes, so it goes by a descriptor of the folder.
class Address {
 public:
  Address(const std::string& file, bool is_abstract)
      : folder_(is_abstract
                    ? -1
                    : uninterrupted("the shared folder",
                                    [] {
                                      return open(folder_for_sockets().c_str(),
                                                  O_PATH | O_DIRECTORY | O_NOFOLLOW | O_CLOEXEC);
                                    })),
        path_(is_abstract ? '\0' + file
                          : "/proc/self/fd/" + std::to_string(folder_.get()) + "/" + file) {
    path_.copy(name_.sun_path, sizeof name_.sun_path - 1);
  }

  const sockaddr* get() const { return reinterpret_cast<const sockaddr*>(&name_); }
  socklen_t length() const { return offsetof(sockaddr_un, sun_path) + path_.size(); }
  const char* path() const { return path_.c_str(); }

 private:
  Descriptor folder_;
  std::string path_;
  sockaddr_un name_{.sun_family = AF_UNIX};
};

Descriptor new_socket(int flags = 0) {
  return Descriptor(uninterrupted("socket", [&] {
    return renumbered_high(socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC | flags, 0));
  }));
}

// What killed senders have left.
void remove_abandoned_sockets() {
  std::error_code unreadable;
  for (const auto& entry : std::filesystem::directory_iterator(folder_for_sockets(), unreadable)) {
    if (entry.path().extension() != kSuffix) continue;
    const Address address(entry.path().filename(), false);
    const Descriptor socket = new_socket(SOCK_NONBLOCK);
    if (connect(socket.get(), address.get(), address.length()) != 0 && errno == ECONNREFUSED) {
      unlink(entry.path().c_str());
    }
  }
}

void limit_waits(const Descriptor& socket) {
  for (const int option : {SO_RCVTIMEO, SO_SNDTIMEO}) {
    setsockopt(socket.get(), SOL_SOCKET, option, &kTimeout, sizeof kTimeout);
  }
}

bool is_same_user(const Descriptor& socket) {
  ucred other{};
  socklen_t size = sizeof other;
  return getsockopt(socket.get(), SOL_SOCKET, SO_PEERCRED, &other, &size) == 0 &&
         other.uid == geteuid();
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

Endpoint new_endpoint() {
  std::random_device random;
  return {std::uniform_int_distribution<std::uint64_t>()(random), folder_for_sockets().empty()};
}

Descriptor listen_at(Endpoint endpoint) {
  Descriptor socket = new_socket();
  // A file gets its name last, since one that nobody listens at is taken for abandoned.
  const Address address(file_name(endpoint), endpoint.is_abstract);
  const Address draft(file_name(endpoint) + (endpoint.is_abstract ? "" : "~"),
                      endpoint.is_abstract);
  if (bind(socket.get(), draft.get(), draft.length()) != 0) fail("bind");
  if (listen(socket.get(), SOMAXCONN) != 0) fail("listen");
  if (endpoint.is_abstract) return socket;
  remove_abandoned_sockets();
  if (std::rename(draft.path(), address.path()) != 0) fail("rename");
  return socket;
}

bool can_be_reached(Endpoint endpoint) {
  return endpoint.is_abstract || access(path_of(endpoint).c_str(), F_OK) == 0;
}

void remove(Endpoint endpoint) {
  if (!endpoint.is_abstract) unlink(path_of(endpoint).c_str());
}

std::optional<Descriptor> accept(int listener) {
  Descriptor socket(
      uninterrupted("accept", [&] { return accept4(listener, nullptr, nullptr, SOCK_CLOEXEC); }));
  if (!is_same_user(socket)) return std::nullopt;
  limit_waits(socket);
  return socket;
}

Descriptor connect_to(Endpoint endpoint) {
  Descriptor socket = new_socket();
  const Address address(file_name(endpoint), endpoint.is_abstract);
  limit_waits(socket);
  uninterrupted("connect", [&] { return connect(socket.get(), address.get(), address.length()); });
  if (!is_same_user(socket)) fail("the other process is another user's", EACCES);
  return socket;
}

void send(const Descriptor& socket, const void* message, std::size_t size, int file) {
  Packet packet(message, size);
  cmsghdr* rights = CMSG_FIRSTHDR(&packet.header);
  *rights = {.cmsg_len = CMSG_LEN(sizeof file), .cmsg_level = SOL_SOCKET, .cmsg_type = SCM_RIGHTS};
  std::memcpy(CMSG_DATA(rights), &file, sizeof file);
  if (file < 0) packet.header.msg_controllen = 0;
  uninterrupted("send", [&] { return sendmsg(socket.get(), &packet.header, MSG_NOSIGNAL); });
}

Descriptor receive(const Descriptor& socket, void* message, std::size_t size) {
  Packet packet(message, size);
  const std::size_t received = uninterrupted(
      "receive", [&] { return recvmsg(socket.get(), &packet.header, MSG_CMSG_CLOEXEC); });
  int descriptor = -1;
  if (const cmsghdr* rights = CMSG_FIRSTHDR(&packet.header);
      rights && rights->cmsg_type == SCM_RIGHTS) {
    std::memcpy(&descriptor, CMSG_DATA(rights), sizeof descriptor);
  }
  Descriptor file(descriptor);
  if (packet.header.msg_flags & MSG_CTRUNC) fail("receive", EMFILE);
  if (received != size) fail("receive", ECONNRESET);
  return file;
}

}  // namespace oversub::ipc
