#pragma once

#include <dirent.h>
#include <fcntl.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <cctype>
#include <cstdlib>

namespace oversub {

// Lists a folder of /proc without allocating. Calls `visit(number, listing)` for each entry that is
// a number; `listing` is the folder's descriptor. False if the list may be incomplete.
template <class Visit>
bool for_each_number_in(const char* path, Visit visit) {
  const int listing = open(path, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
  if (listing < 0) return false;
  alignas(dirent64) char buffer[4096];
  long size;
  while ((size = syscall(SYS_getdents64, listing, buffer, sizeof buffer)) > 0) {
    for (long at = 0; at < size;) {
      const auto* entry = reinterpret_cast<const dirent64*>(buffer + at);
      if (std::isdigit(entry->d_name[0])) visit(std::atoi(entry->d_name), listing);
      at += entry->d_reclen;
    }
  }
  close(listing);
  return size == 0;
}

}  // namespace oversub
