#include "pager/access_log.h"

namespace oversub {

std::atomic<bool> AccessLog::wanted{false};

AccessLog::AccessLog(Bytes chunk_size, Bytes device_capacity)
    : text_("oversub-accesses 1 " + std::to_string(chunk_size) + " " +
            std::to_string(device_capacity) + "\n") {}

std::string AccessLog::number_of(const Chunk& chunk) {
  const auto [entry, is_new] = numbers_.try_emplace(&chunk, next_number_);
  const std::string number = " " + std::to_string(entry->second);
  if (is_new) text_ += "n" + number + " " + std::to_string(chunk.size) + "\n";
  next_number_ += is_new;
  return number;
}

void AccessLog::used(std::span<const Want> wants) {
  std::string numbers;
  for (const Want& want : wants) {
    if (want.on_device) numbers += number_of(*want.chunk);
  }
  text_ += "u" + numbers + "\n";
}

void AccessLog::freed(std::span<const Chunk> chunks) {
  write('f', chunks);
  for (const Chunk& chunk : chunks) numbers_.erase(&chunk);
}

void AccessLog::write(char letter, std::span<const Chunk> chunks) {
  std::string numbers;
  for (const Chunk& chunk : chunks) numbers += number_of(chunk);
  text_ += letter + numbers + "\n";
}

}  // namespace oversub
