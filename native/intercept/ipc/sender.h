#pragma once

#include <map>
#include <mutex>

#include "gpu/pager/pager.h"
#include "intercept/ipc/channel.h"

namespace oversub::ipc {

// The paged arrays that this process has given out handles for. From the first of them on, a thread
// hands their frames to whoever opens one. Thread-safe, and never destroyed.
class Sender {
 public:
  static Sender& instance();

  // The same handle each time for one allocation. Throws std::runtime_error, with the reason.
  Handle offer(Pager& pager, Extent whole);
  // Must come before the allocations that start in this range are freed.
  void withdraw(Extent range);

 private:
  struct Offer {
    std::uint64_t array;
    Bytes size;
    std::vector<SharedFrame> frames;
  };

  void start();
  void listen(int listener);
  void serve(const Descriptor& receiver);
  void send_frames(const Descriptor& receiver, std::uint64_t array);
  std::pair<FrameMessage, Descriptor> export_frame(std::uint64_t array, std::size_t index);

  std::mutex offering_;  // Held while an array is paged in, which `mutex_` never is.
  Endpoint endpoint_;
  std::uint64_t arrays_ = 0;
  std::atomic<int> listener_{-1};
  std::mutex mutex_;
  std::map<CUdeviceptr, Offer> offers_;
  std::map<std::uint64_t, const Offer*> by_array_;
};

}  // namespace oversub::ipc
