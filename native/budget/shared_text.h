#pragma once

#include <array>
#include <atomic>
#include <string_view>

namespace oversub {

// A name in shared memory, cut to fit and safe to print. A reader may get parts of two names.
template <std::size_t kSize>
class SharedText {
 public:
  using Copy = std::array<char, kSize + 1>;

  void set(std::string_view text) {
    for (std::size_t at = 0; at < kSize; ++at) {
      const char letter = at >= text.size() ? '\0' : is_printable(text[at]) ? text[at] : '?';
      letters_[at].store(letter, std::memory_order_relaxed);
    }
  }

  Copy get() const {
    Copy text{};
    for (std::size_t at = 0; at < kSize; ++at) text[at] = letters_[at];
    return text;
  }

 private:
  static bool is_printable(char letter) { return ' ' <= letter && letter <= '~'; }

  std::array<std::atomic<char>, kSize> letters_;
};

}  // namespace oversub
