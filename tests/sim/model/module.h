// Modules: the entry points of PTX text, each bound by name to its C++ twin.
#pragma once

#include <string_view>

#include "model/handles.h"
#include "model/kernel.h"

namespace sim {

struct Function : Object {
  struct Parameter {
    size_t offset, size;
  };

  size_t argument_size() const {
    return parameters.empty() ? 0 : parameters.back().offset + parameters.back().size;
  }

  std::string name;
  Object* module = nullptr;
  std::vector<Parameter> parameters;
  size_t shared_bytes = 0;
  size_t local_bytes = 0;
  Twin twin = nullptr;
  bool is_kernel = false;  // A CUkernel from a library, not a CUfunction from a module.
  std::shared_ptr<Function> as_function;  // What cuKernelGetFunction gives for a kernel.
};

struct Module : Object {
  std::vector<std::shared_ptr<Function>> functions;
  uint32_t id = 0;  // CUPTI's, once it is loaded. A library waits for its first use.
};

// Only the sections that list each kernel's parameters.
std::string make_cubin(const Module& module);

// Reads declarations only; instructions are the twin's business.
std::vector<Function> parse_ptx(std::string_view text);

}  // namespace sim
