#pragma once

#include <cstring>
#include <memory>

#include "observe/trace/format.h"

namespace oversub::trace {

// Records on their way to the file. It never allocates once made, and only the pages that it has
// used take memory.
class Frame {
 public:
  Frame(format::Content content, std::size_t capacity)
      : content_(content), capacity_(capacity), bytes_(new std::byte[capacity]) {}

  static std::size_t size_of(format::Piece head, format::Piece rest = {}) {
    return sizeof(format::Record) + head.size() + rest.size();
  }

  bool empty() const { return size_ == sizeof(format::Frame); }
  std::size_t size() const { return size_; }
  std::size_t room() const { return capacity_ - size_; }
  void clear() { size_ = sizeof(format::Frame); }

  // False, and nothing changes, if there is no room.
  bool add(std::uint8_t kind, std::uint64_t time, format::Piece head, format::Piece rest = {}) {
    if (size_of(head, rest) > room()) return false;
    const auto size = static_cast<std::uint32_t>(head.size() + rest.size());
    // The writer's thread has read these lines since they were last written.
    __builtin_prefetch(bytes_.get() + size_ + 256, 1);
    put(format::bytes_of(format::Record{kind | size << 8, time}));
    put(head);
    put(rest);
    return true;
  }

  bool add(const Frame& other) {
    if (other.records().size() > room()) return false;
    put(other.records());
    return true;
  }

  // The whole frame, as it goes into the file.
  format::Piece seal() {
    format::Frame frame{0, content_, static_cast<std::uint32_t>(records().size())};
    std::memcpy(bytes_.get(), &frame, sizeof frame);
    const format::Piece whole(bytes_.get(), size_);
    frame.checksum = format::checksum(whole.subspan(sizeof frame.checksum));
    std::memcpy(bytes_.get(), &frame, sizeof frame);
    return whole;
  }

 private:
  format::Piece records() const {
    return format::Piece(bytes_.get(), size_).subspan(sizeof(format::Frame));
  }

  void put(format::Piece piece) {
    if (!piece.empty()) std::memcpy(bytes_.get() + size_, piece.data(), piece.size());
    size_ += piece.size();
  }

  format::Content content_;
  std::size_t capacity_;
  std::unique_ptr<std::byte[]> bytes_;
  std::size_t size_ = sizeof(format::Frame);
};

}  // namespace oversub::trace
