#include "base/notice.h"

#include <fcntl.h>
#include <sys/uio.h>
#include <unistd.h>

#include <atomic>
#include <cerrno>

#include "base/observers.h"
#include "base/own_threads.h"

namespace oversub {
namespace {

std::atomic<bool> g_quiet{false};
std::atomic<bool (*)(std::string_view)> g_already_said{nullptr};
std::atomic<void (*)(std::string_view, bool)> g_listener{nullptr};

iovec piece(std::string_view text) { return {const_cast<char*>(text.data()), text.size()}; }

// Once standard error is closed, the next file that the program opens takes its number. Python
// marks such a file close-on-exec, which a standard stream never is.
bool has_standard_error() { return fcntl(STDERR_FILENO, F_GETFD) == 0; }

const bool g_began_with_standard_error = has_standard_error();

void print(std::string_view text) {
  if (!g_began_with_standard_error || !has_standard_error()) return;
  const iovec line[] = {piece("oversub: "), piece(text), piece("\n")};
  while (writev(STDERR_FILENO, line, 3) < 0 && errno == EINTR) {
  }
}

}  // namespace

void set_quiet(bool quiet) { g_quiet = quiet; }

void set_already_said(bool (*test)(std::string_view)) { g_already_said = test; }

void set_notice_listener(void (*listener)(std::string_view, bool)) { g_listener = listener; }

void notice(std::string_view text) { notice_on(text, text); }

void notice_on(std::string_view topic, std::string_view text) {
  with_program_files([&] {
    const auto already_said = g_already_said.load();
    if (!g_quiet && !(already_said && already_said(topic))) print(text);
  });
  if (const auto listener = g_listener.load()) listener(text, false);
}

void alert(std::string_view text) {
  with_program_files([&] { print(text); });
  if (const auto listener = g_listener.load()) listener(text, true);
}

void alert_out_of_memory(std::string_view text) {
  observers().ran_out_of_memory(text);
  alert(text);
}

}  // namespace oversub
