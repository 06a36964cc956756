#include "model/options.h"

#include <cstdio>
#include <cstdlib>
#include <string_view>

namespace sim {

void reject_variable(const char* name) {
  std::fprintf(stderr, "simulated driver: cannot read %s=%s\n", name, std::getenv(name));
  std::abort();
}

uint64_t number_from_environment(const char* name, uint64_t fallback) {
  const char* text = std::getenv(name);
  if (!text) return fallback;
  char* end;
  uint64_t value = std::strtoull(text, &end, 10);
  if (end == text || *text == '-') reject_variable(name);
  if (!*end) return value;
  size_t suffix = std::string_view("KMG").find(*end);
  if (suffix == std::string_view::npos || end[1]) reject_variable(name);
  return value << 10 * (suffix + 1);
}

const Options& options() {
  static const Options value;
  return value;
}

}  // namespace sim
