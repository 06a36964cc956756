#include "common/bytes.h"

#include <cstdio>

namespace oversub {

std::string format_bytes(Bytes bytes) {
  static constexpr const char* kUnits[] = {"B", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB"};
  double value = static_cast<double>(bytes);
  int unit = 0;
  for (; value >= 1024; value /= 1024) ++unit;
  char text[32];
  std::snprintf(text, sizeof text, "%.*f %s", unit < 3 ? 0 : 2, value, kUnits[unit]);
  return text;
}

}  // namespace oversub
