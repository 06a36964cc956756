#include "hook/ipc_sender.h"

#include <random>
#include <system_error>

#include "pager/threads.h"

namespace oversub::ipc {

Sender& Sender::instance() {
  static Sender& sender = *new Sender;
  return sender;
}

void Sender::start() {
  std::random_device random;
  name_ = std::uniform_int_distribution<std::uint64_t>()(random);
  File listener = listen_as(name_);
  listener_ = listener.get();
  try {
    start_thread("oversub-ipc", nullptr, [this] { serve(); }).detach();
  } catch (...) {
    listener_ = -1;
    throw;
  }
  listener.release();
  // A child that kept the socket open would leave receivers waiting, once we had gone.
  pthread_atfork(nullptr, nullptr, [] { const File inherited(instance().listener_.exchange(-1)); });
}

Handle Sender::offer(Pager& pager, Extent whole) {
  if (!pager.gpu().exports()) throw std::runtime_error("this driver cannot export mapped memory");
  std::lock_guard one_at_a_time(offering_);
  if (listener_ < 0) start();
  std::unique_lock lock(mutex_);
  if (!offers_.contains(whole.address)) {
    lock.unlock();
    std::vector<SharedFrame> frames = pager.share(whole);
    lock.lock();
    const Offer& offer = offers_[whole.address] = {++arrays_, whole.size, std::move(frames)};
    by_array_[offer.array] = &offer;
  }
  return {.sender = name_, .array = offers_[whole.address].array};
}

void Sender::withdraw(Extent range) {
  if (listener_ < 0) return;
  std::lock_guard lock(mutex_);
  auto offer = offers_.lower_bound(range.address);
  for (; offer != offers_.end() && offer->first < range.end(); offer = offers_.erase(offer)) {
    by_array_.erase(offer->second.array);
  }
}

void Sender::serve() {
  while (true) {
    try {
      const File receiver = accept(listener_);
      Handle wanted;
      receive(receiver, &wanted, sizeof wanted);
      send_frames(receiver, wanted.array);
    } catch (const std::system_error& error) {
      // It is the receiver that reports a failure, unless the program has closed our socket.
      if (error.code().value() == EBADF || error.code().value() == ENOTSOCK) return;
      std::this_thread::sleep_for(10ms);
    }
  }
}

void Sender::send_frames(const File& receiver, std::uint64_t array) {
  for (Bytes index = 0, sent = 0;; ++index) {
    const auto [message, file] = export_frame(array, index);
    send(receiver, &message, sizeof message, file.get());
    if ((sent += message.frame_size) >= message.array_size || message.status != CUDA_SUCCESS)
      return;
  }
}

std::pair<FrameMessage, File> Sender::export_frame(std::uint64_t array, std::size_t index) {
  std::lock_guard lock(mutex_);
  const auto found = by_array_.find(array);
  if (found == by_array_.end() || index >= found->second->frames.size()) {
    return {FrameMessage{CUDA_ERROR_NOT_FOUND, 0, 0}, File()};
  }
  const SharedFrame& frame = found->second->frames[index];
  int file = -1;
  const CUresult status = driver().cuMemExportToShareableHandle(
      &file, frame.handle, CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR, 0);
  return {FrameMessage{status, found->second->size, frame.size},
          File(status == CUDA_SUCCESS ? file : -1)};
}

}  // namespace oversub::ipc
