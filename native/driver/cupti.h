#pragma once

#include <cuda.h>

#include <cstddef>
#include <cstdint>
#include <stdexcept>
#include <string>

namespace oversub {

// The leading fields of CUpti_CallbackData. Its own header needs the CUDA compiler's.
struct CallbackData {
  enum Site : int { kEnter = 0, kExit = 1 } site;
  const char* function_name;
  void* params;
  CUresult* result;
  const char* symbol_name;
  CUcontext context;
};

// CUpti_ResourceData, for a module that has been loaded or is about to be unloaded.
struct ModuleData {
  enum Event : std::uint32_t { kLoaded = 6, kUnloading = 7 };
  struct Module {
    std::uint32_t id;
    std::size_t cubin_size;
    const std::byte* cubin;
  };

  CUcontext context;
  CUstream stream;
  const Module* module;
};

// There is none, or it is of the wrong release. The message says what to install.
class UnsuitableCupti : public std::runtime_error {
  using std::runtime_error::runtime_error;
};

// The process's one subscription to CUPTI's driver callbacks.
class Cupti {
 public:
  enum Domain : int { kCalls = 1, kResources = 3 };
  // `data` is a CallbackData or a ModuleData, by the domain.
  using Callback = void (*)(void* user, Domain domain, std::uint32_t id, const void* data);

  // Throws std::runtime_error, with the reason, if there is no subscription to be had.
  Cupti(const std::string& library_path, Callback callback);
  ~Cupti();
  Cupti(const Cupti&) = delete;
  Cupti& operator=(const Cupti&) = delete;

  // False for a call that is newer than this CUPTI.
  bool watch(std::uint32_t id);
  bool watch_modules();
  // Of the CUDA that it came with, in the driver's form. CUPTI 12 does not tell its minor version.
  int cuda_version() const { return cuda_version_; }
  static std::string how_to_install();

 private:
  int cuda_version_ = 0;
  void* subscriber_ = nullptr;
  int (*enable_)(std::uint32_t on, void* subscriber, int domain, std::uint32_t id);
  int (*unsubscribe_)(void* subscriber);
};

}  // namespace oversub
