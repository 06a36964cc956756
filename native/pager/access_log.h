#pragma once

#include <span>
#include <string>
#include <unordered_map>

#include "pager/demand.h"

namespace oversub {

// Writes down what the policy is told, so that it can be replayed without a GPU. Guarded by the
// pager's lock. After the line "oversub-accesses 1 <chunk size> <device capacity>", each line is a
// letter and the numbers of some chunks:
//
//   n  a new chunk, and its size      d  a pool took these back: they are dead
//   u  one call uses these            r  the pool handed these out again
//   f  these were freed
class AccessLog {
 public:
  // Whether a pager that is made from now on keeps one.
  static std::atomic<bool> wanted;

  AccessLog(Bytes chunk_size, Bytes device_capacity);

  void used(std::span<const Want> wants);
  void died(std::span<const Chunk> chunks) { write('d', chunks); }
  void reused(std::span<const Chunk> chunks) { write('r', chunks); }
  void freed(std::span<const Chunk> chunks);

  const std::string& text() const { return text_; }

 private:
  std::string number_of(const Chunk& chunk);
  void write(char letter, std::span<const Chunk> chunks);

  std::string text_;
  std::unordered_map<const Chunk*, std::size_t> numbers_;
  std::size_t next_number_ = 0;
};

}  // namespace oversub
