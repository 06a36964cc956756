#pragma once

#include <atomic>
#include <map>
#include <mutex>

#include "driver/cupti.h"
#include "intercept/operands/signature.h"

namespace oversub {

// For drivers that cannot describe a kernel: the cubins that CUPTI shows as they are loaded, and
// the handles that the program gets from them. Thread-safe, and never destroyed.
//
// Generated kernels share names, so a cubin is tied to the module or library (its owner) that the
// loading thread's call was about. CUPTI does not say which that is.
class LoadedCode {
 public:
  static LoadedCode& instance();

  // Has the hook report the calls that load code and hand out kernels.
  static void observe_calls();
  void note_module(ModuleData::Event event, const ModuleData::Module& module);
  // For a kernel of our own, whose calls the hook does not see.
  void declare(CUfunction function, const char* name, std::span<const std::size_t> sizes);

  void note_cuda_start() { has_seen_all_ = true; }
  // Otherwise some code may have been loaded before oversub started.
  bool has_seen_all() const { return has_seen_all_; }

  Signature signature_of(CUfunction handle, const char* launched_as);

 private:
  struct Cubin {
    KernelsByName kernels;
    const void* owner = nullptr;
  };
  struct Handle {
    std::string name;
    const void* owner = nullptr;
    std::optional<ParameterSizes> declared = std::nullopt;
  };

  void note_function(CUfunction function, CUmodule module, const char* name);
  void claim_new_cubin(const void* owner);
  void add_handle(const void* handle, Handle origin);
  Handle origin_of(const void* handle);
  void forget(const void* owner);
  void load(CUkernel kernel);
  std::optional<ParameterSizes> sizes_of(const Handle& origin);

  std::mutex mutex_;
  std::map<std::uint32_t, Cubin> cubins_;            // By CUPTI's id.
  std::unordered_map<const void*, Handle> handles_;  // Of kernels, and of libraries' modules.
  std::atomic<bool> has_seen_all_{false};
};

}  // namespace oversub
