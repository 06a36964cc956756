#include "observe/trace/format.h"

#include <array>
#include <cstring>

namespace oversub::trace::format {
namespace {

// Table n gives the remainder of a byte that n zero bytes follow, so a step takes eight bytes.
constexpr auto kRemainders = [] {
  std::array<std::array<std::uint32_t, 256>, 8> tables{};
  for (std::uint32_t byte = 0; byte < 256; ++byte) {
    std::uint32_t remainder = byte;
    for (auto& table : tables) {
      for (int bit = 0; bit < 8; ++bit) remainder = remainder >> 1 ^ (remainder & 1) * 0xedb88320;
      table[byte] = remainder;
    }
  }
  return tables;
}();

}  // namespace

std::uint32_t checksum(Piece bytes) {
  std::uint32_t sum = ~0u;
  for (; bytes.size() >= 8; bytes = bytes.subspan(8)) {
    std::uint64_t word;
    std::memcpy(&word, bytes.data(), 8);
    word ^= sum;
    sum = 0;
    for (int index = 0; index < 8; ++index) sum ^= kRemainders[7 - index][word >> 8 * index & 255];
  }
  for (const std::byte byte : bytes) {
    sum = sum >> 8 ^ kRemainders[0][(sum ^ std::to_integer<std::uint32_t>(byte)) & 255];
  }
  return ~sum;
}

}  // namespace oversub::trace::format
