#include "observe/trace/trace.h"

#include <cstdlib>

#include "entry/python/bindings.h"

namespace oversub::python {
namespace {

std::string text_of(const nb::bytes& bytes) { return {bytes.c_str(), bytes.size()}; }

// Paths need not be UTF-8, so a failure comes back as bytes.
nb::bytes failure_of(auto work) {
  try {
    work();
    return nb::bytes("");
  } catch (const std::exception& error) {
    return nb::bytes(error.what());
  }
}

}  // namespace

void bind_trace(nb::module_ module) {
  module.def("begin_run", [](const nb::bytes& path) {
    return failure_of([&] { trace::begin_run(text_of(path)); });
  });
  module.def("start", [](const nb::bytes& path, Bytes limit) {
    return failure_of([&] { trace::start(text_of(path), limit); });
  });
  module.def("stop", &trace::stop, nb::call_guard<nb::gil_scoped_release>());
  module.def("describe", [](const nb::bytes& key, const nb::bytes& value) {
    trace::describe(text_of(key), text_of(value));
  });
  module.def("environment_value", [](const char* name) {
    const char* value = std::getenv(name);
    return nb::bytes(value ? value : "");
  });
}

}  // namespace oversub::python
