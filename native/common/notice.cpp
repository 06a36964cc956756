#include "common/notice.h"

#include <sys/uio.h>
#include <unistd.h>

#include <atomic>
#include <cerrno>

namespace oversub {
namespace {

std::atomic<bool> g_quiet{false};

iovec piece(std::string_view text) { return {const_cast<char*>(text.data()), text.size()}; }

}  // namespace

void set_quiet(bool quiet) { g_quiet = quiet; }

void notice(std::string_view text) {
  if (!g_quiet) alert(text);
}

void alert(std::string_view text) {
  const iovec line[] = {piece("oversub: "), piece(text), piece("\n")};
  while (writev(STDERR_FILENO, line, 3) < 0 && errno == EINTR) {
  }
}

}  // namespace oversub
