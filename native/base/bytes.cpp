#include "base/bytes.h"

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

std::string format_at_most(Bytes bytes) {
  if (bytes < kGiB) return format_bytes(round_down(bytes, bytes < kMiB ? kKiB : kMiB));
  Bytes unit = kGiB;
  while (bytes / unit >= 1024) unit *= 1024;
  const Bytes hundredths = static_cast<Bytes>(__uint128_t{bytes} * 100 / unit);
  return format_bytes(static_cast<Bytes>(__uint128_t{hundredths} * unit / 100) + 1);
}

}  // namespace oversub
