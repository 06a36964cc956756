#include "gpu/tiers/frames.h"

#include <utility>

namespace oversub {

Frame::~Frame() {
  replaced_.clear();
  window_.reset();
  if (memory_) driver().cuMemRelease(memory_->handle);
  if (pages_) {
    const InContext current(gpu_.context());
    pages_.reset();
  }
  account_.refund(charge_);
}

void Frame::settle_trade() {
  replaced_.clear();
  account_.refund(std::exchange(charge_, size_) - size_);
}

void Frame::allocate() {
  if (memory_ || pages_) return;
  settle_trade();
  if (tier_ == Tier::kHost && !gpu_.maps_host()) {
    pages_ = gpu_.pin(size_);
  } else {
    memory_ = gpu_.allocate(tier_, size_);
  }
}

CUdeviceptr Frame::window() {
  if (pinned_pages()) return pages_->on_gpu();
  if (!window_) window_.emplace(gpu_, memory(), size_, Window::User::kGpu);
  return window_->address();
}

FramePtr FramePool::reuse(Bytes size) {
  const auto found = cache_.find(size);
  if (found == cache_.end()) return nullptr;
  cached_ -= size;
  return std::move(cache_.extract(found).mapped());
}

FramePtr FramePool::grow(Bytes size) {
  if (room() < size || !tab_.charge(size)) return nullptr;
  return FramePtr(new Frame(gpu_, tier_, tab_, size, size));
}

FramePtr FramePool::claim(Bytes size) {
  if (FramePtr frame = reuse(size)) return frame;
  if (FramePtr frame = grow(size)) return frame;

  const Bytes uncharged = room();
  if (cached_ == 0 || cached_ + uncharged < size) return nullptr;
  std::vector<FramePtr> traded;
  Bytes gained = 0;
  do {
    traded.push_back(pop_smallest());
    gained += traded.back()->size();
  } while (gained + uncharged < size);

  const Bytes missing = excess(size, gained);
  if (missing > 0 && !tab_.charge(missing)) {
    for (FramePtr& old : traded) put(std::move(old));
    return nullptr;
  }
  FramePtr frame(new Frame(gpu_, tier_, tab_, size, missing));
  for (FramePtr& old : traded) frame->charge_ += std::exchange(old->charge_, 0);
  frame->replaced_ = std::move(traded);
  return frame;
}

void FramePool::put(FramePtr frame) {
  if (!frame) return;
  const Bytes size = frame->size();
  cache_.emplace(size, std::move(frame));
  cached_ += size;
}

std::vector<FramePtr> FramePool::shed(Bytes bytes, Bytes keep) {
  std::vector<FramePtr> frames;
  while (bytes > 0 && !cache_.empty() && cached_ - cache_.begin()->first >= keep) {
    frames.push_back(pop_smallest());
    bytes = excess(bytes, frames.back()->size());
  }
  return frames;
}

FramePtr FramePool::pop_smallest() { return reuse(cache_.begin()->first); }

}  // namespace oversub
