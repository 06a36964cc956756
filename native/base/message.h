#pragma once

#include <cstdarg>
#include <cstdio>
#include <string_view>

#include "base/bytes.h"

namespace oversub {

// A formatted line that needs no heap, for use inside malloc and beside paused threads.
class Message {
 public:
  [[gnu::format(printf, 2, 3)]] explicit Message(const char* format, ...) {
    va_list arguments;
    va_start(arguments, format);
    std::vsnprintf(text_, sizeof text_, format, arguments);
    va_end(arguments);
  }

  operator std::string_view() const { return text_; }
  const char* c_str() const { return text_; }

 private:
  char text_[2048];
};

}  // namespace oversub
