#include "observe/attribution/attribution.h"

#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "base/exemption.h"
#include "budget/limit_cause.h"
#include "entry/python/bindings.h"
#include "entry/python/python_stack.h"
#include "entry/python/stall_warning.h"
#include "gpu/registry.h"
#include "host/arrays/stall_warning.h"
#include "observe/attribution/breakdown.h"
#include "observe/attribution/holders.h"
#include "observe/attribution/out_of_memory.h"

namespace oversub::python {
namespace {

using namespace attribution;

// It may hold a path.
nb::object text_of(const std::string& bytes) {
  return nb::steal(PyUnicode_DecodeFSDefaultAndSize(bytes.data(), bytes.size()));
}

template <class Read>
auto without_gil(Read read) {
  const nb::gil_scoped_release released;
  const Exemption exemption;
  return read();
}

nb::object device_or_none(int device) { return device < 0 ? nb::none() : nb::cast(device); }

nb::list read_breakdowns() {
  static constexpr const char* kBases[] = {"measured", "estimated", "remainder"};
  nb::list all;
  for (const Breakdown& each : without_gil(breakdowns)) {
    nb::list parts;
    for (const Part& part : each.parts) {
      parts.append(nb::make_tuple(text_of(part.name), part.size,
                                  kBases[static_cast<int>(part.basis)], text_of(part.detail)));
    }
    all.append(nb::make_tuple(text_of(each.title), device_or_none(each.device), each.used,
                              each.total, text_of(each.source), parts, text_of(as_text(each))));
  }
  return all;
}

nb::list read_holders(std::size_t count) {
  nb::list all;
  for (const Holder& each : without_gil([&] { return largest_holders(count); })) {
    nb::list stack;
    for (const SourceLine& line : each.site->stack) {
      stack.append(nb::make_tuple(text_of(line.file), line.line, text_of(line.function)));
    }
    all.append(nb::make_tuple(device_or_none(each.device), each.size, each.count,
                              text_of(each.what), text_of(each.site->label), stack));
  }
  return all;
}

using DeviceUse = std::tuple<int, Bytes, Bytes, Bytes>;

std::vector<DeviceUse> read_devices() {
  std::vector<DeviceUse> devices;
  GpuRegistry::instance().for_each_pager([&](Pager& pager) {
    const PagerStats stats = pager.stats();
    devices.emplace_back(pager.gpu().device(), stats.device_used, stats.device_peak,
                         stats.device_limit);
  });
  return devices;
}

// In C, so that tracebacks do not show it.
PyObject* call_lending_site(PyObject* function, PyObject* arguments, PyObject* keywords) {
  std::optional<LentSite> lent;
  if (const Exemption exemption; true) lent.emplace();
  return PyObject_Call(function, arguments, keywords);
}

}  // namespace

void bind_attribution(nb::module_ module) {
  module.def("start", [](const std::vector<nb::bytes>& plumbing) {
    std::vector<std::string> folders;
    for (const nb::bytes& folder : plumbing) folders.emplace_back(folder.c_str(), folder.size());
    read_python_stacks_with(own_stack_reader(), std::move(folders));
    attribution::start();
  });
  module.def("set_host_patience", [](double seconds) {
    host::set_host_patience(std::chrono::duration_cast<Duration>(std::min(seconds, 1e7) * 1s));
  });
  module.def("warn_of_stalls_if_due", &warn_of_stalls_if_due);
  module.def("stop_reading_stacks", &stop_reading_stacks);
  module.def("breakdowns", &read_breakdowns);
  module.def("devices", [] { return without_gil(read_devices); });
  module.def("holders", &read_holders);
  module.def("closing_report", [] { return text_of(without_gil(closing_report)); });
  module.def("describe_gpu_holders",
             [] { return text_of(without_gil([] { return describe_gpu_holders(); })); });
  module.def("host_cure", &host_cure);
  module.def("trace_out_of_memory",
             [](const nb::bytes& text) { trace_out_of_memory({text.c_str(), text.size()}); });
  module.def("lending_site", [](nb::callable function) {
    static PyMethodDef definition = {
        "run_backward", reinterpret_cast<PyCFunction>(reinterpret_cast<void*>(call_lending_site)),
        METH_VARARGS | METH_KEYWORDS, nullptr};
    return nb::steal(PyCFunction_New(&definition, function.ptr()));
  });
  bind_cupy_blocks(module);
}

}  // namespace oversub::python
