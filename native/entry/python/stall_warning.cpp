#include "entry/python/stall_warning.h"

#include <pthread.h>
#include <unistd.h>

#include "entry/python/bindings.h"
#include "host/arrays/stall_warning.h"
#include "observe/attribution/sites.h"

namespace oversub::python {
namespace {

using attribution::SourceLine;

// None if that thread runs no Python. No thread that is listed can end while we have the GIL.
nb::object frame_of(pid_t thread) {
  const nb::dict frames = nb::cast<nb::dict>(nb::handle(PySys_GetObject("_current_frames"))());
  for (const auto [identity, frame] : frames) {
    clockid_t clock;
    if (pthread_getcpuclockid(nb::cast<pthread_t>(identity), &clock) == 0 &&
        clock == cpu_clock_of(thread)) {
      return nb::borrow(frame);
    }
  }
  return nb::none();
}

std::vector<SourceLine> stack_from(nb::object frame) {
  const auto encoded = [](nb::handle text) {
    return std::string(nb::bytes(text.attr("encode")("utf-8", "replace")).c_str());
  };
  std::vector<SourceLine> stack;
  for (; !frame.is_none(); frame = frame.attr("f_back")) {
    const nb::object code = frame.attr("f_code"), line = frame.attr("f_lineno");
    stack.push_back({encoded(code.attr("co_filename")), encoded(code.attr("co_name")),
                     line.is_none() ? 0 : nb::cast<std::uint32_t>(line)});
  }
  return stack;
}

}  // namespace

void warn_of_stalls_if_due() {
  const pid_t thread = host::thread_to_warn_of();
  if (thread == 0) return;
  // A library's worker has no line of the user's, and the main thread is mostly its caller.
  std::vector<SourceLine> stack = stack_from(frame_of(thread));
  if (thread != getpid())
    std::ranges::move(stack_from(frame_of(getpid())), std::back_inserter(stack));
  const attribution::Site* site = attribution::python_site_of(std::move(stack));
  host::warn_of_stalls(site && !site->stack.empty() ? site->label : "");
}

}  // namespace oversub::python
