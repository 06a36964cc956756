#pragma once

#include <string>
#include <string_view>

#include "base/descriptor.h"

namespace oversub::status {

// A small file that holds this process's latest report; oversub/tools/top/pages.py reads it. The
// process keeps a POSIX lock on it, which no child inherits and which any death releases.
class Page {
 public:
  static constexpr std::size_t kLongestReport = 8184;

  explicit Page(std::string folder);
  Page(const Page&) = delete;
  Page& operator=(const Page&) = delete;

  // Makes the file, or makes it again if it has been removed. For one thread.
  void ensure();
  // Never blocks, and a reader never sees half a report. For the same thread.
  void publish(std::string_view report);
  // Removes the pages that nobody holds.
  void sweep() const;
  // For any thread, as the process exits.
  void remove() const;

 private:
  struct Layout;
  void release();

  const std::string folder_;
  const std::string name_;
  const std::string path_;
  Layout* layout_ = nullptr;
  int fd_ = -1;
  FileIdentity identity_;
};

}  // namespace oversub::status
