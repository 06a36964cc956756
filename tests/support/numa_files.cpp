// Preloaded: what Linux says of NUMA nodes is read from the folder NUMA_FILES instead.
#include <dlfcn.h>

#include <cstdio>
#include <cstdlib>
#include <string>
#include <string_view>

extern "C" FILE* fopen(const char* path, const char* mode) {
  constexpr std::string_view kNodes = "/sys/devices/system/node";
  const auto real = reinterpret_cast<decltype(&fopen)>(dlsym(RTLD_NEXT, "fopen"));
  if (!std::string_view(path).starts_with(kNodes)) return real(path, mode);
  return real((std::getenv("NUMA_FILES") + std::string(path + kNodes.size())).c_str(), mode);
}
