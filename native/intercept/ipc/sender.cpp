#include "intercept/ipc/sender.h"

#include <cstdlib>
#include <system_error>

#include "base/fork_handlers.h"
#include "gpu/pager/threads.h"

namespace oversub::ipc {

Sender& Sender::instance() {
  static Sender& sender = *new Sender;
  return sender;
}

void Sender::start() {
  // A child that kept the socket open would leave receivers waiting, once we had gone.
  const auto in_child = [] { const Descriptor inherited(instance().listener_.exchange(-1)); };
  static std::once_flag registered;
  std::call_once(registered, on_fork, ForkStage::kGpu, ForkHandlers{.in_child = in_child});
  [[maybe_unused]] static const int at_exit = std::atexit([] {
    if (instance().listener_ >= 0) remove(instance().endpoint_);
  });
  const Endpoint endpoint = new_endpoint();
  Descriptor listener = listen_at(endpoint);
  start_thread("oversub-ipc", nullptr, [this, socket = listener.get()] {
    listen(socket);
  }).detach();
  endpoint_ = endpoint;
  listener_ = listener.release();  // An earlier one can have no more callers.
}

Handle Sender::offer(Pager& pager, Extent whole) {
  if (!pager.gpu().exports()) throw std::runtime_error("this driver cannot export mapped memory");
  std::lock_guard one_at_a_time(offering_);
  if (listener_ < 0 || !can_be_reached(endpoint_)) start();
  std::unique_lock lock(mutex_);
  if (!offers_.contains(whole.address)) {
    lock.unlock();
    std::vector<SharedFrame> frames = pager.share(whole);
    lock.lock();
    const Offer& offer = offers_[whole.address] = {++arrays_, whole.size, std::move(frames)};
    by_array_[offer.array] = &offer;
  }
  return {.sender = endpoint_, .array = offers_[whole.address].array};
}

void Sender::withdraw(Extent range) {
  if (listener_ < 0) return;
  std::lock_guard lock(mutex_);
  auto offer = offers_.lower_bound(range.address);
  for (; offer != offers_.end() && offer->first < range.end(); offer = offers_.erase(offer)) {
    by_array_.erase(offer->second.array);
  }
}

// Each receiver gets a thread, so that one which is stopped holds up no other.
void Sender::listen(int listener) {
  while (true) {
    try {
      if (std::optional<Descriptor> caller = accept(listener)) {
        const auto receiver = std::make_shared<Descriptor>(std::move(*caller));
        start_thread("oversub-ipc", nullptr, [this, receiver] { serve(*receiver); }).detach();
      }
    } catch (const std::system_error& error) {
      // Closed by the program. Otherwise threads or descriptors have run out.
      const int code = error.code().value();
      if (code == EINVAL || code == EBADF || code == ENOTSOCK) return;
      std::this_thread::sleep_for(10ms);
    }
  }
}

void Sender::serve(const Descriptor& receiver) try {
  Handle wanted;
  receive(receiver, &wanted, sizeof wanted);
  send_frames(receiver, wanted.array);
} catch (const std::system_error&) {
  // It is the receiver that reports a failure.
}

void Sender::send_frames(const Descriptor& receiver, std::uint64_t array) {
  for (Bytes index = 0, sent = 0;; ++index) {
    const auto [message, file] = export_frame(array, index);
    send(receiver, &message, sizeof message, file.get());
    if ((sent += message.frame_size) >= message.array_size || message.status != CUDA_SUCCESS)
      return;
  }
}

std::pair<FrameMessage, Descriptor> Sender::export_frame(std::uint64_t array, std::size_t index) {
  std::lock_guard lock(mutex_);
  const auto found = by_array_.find(array);
  if (found == by_array_.end() || index >= found->second->frames.size()) {
    return {FrameMessage{CUDA_ERROR_NOT_FOUND, 0, 0}, Descriptor()};
  }
  const SharedFrame& frame = found->second->frames[index];
  int file = -1;
  const CUresult status = driver().cuMemExportToShareableHandle(
      &file, frame.handle, CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR, 0);
  return {FrameMessage{status, found->second->size, frame.size},
          Descriptor(status == CUDA_SUCCESS ? file : -1)};
}

}  // namespace oversub::ipc
