#pragma once

#include <cuda.h>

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

// There is none, or it is of the wrong release. The message says what to install.
class UnsuitableCupti : public std::runtime_error {
  using std::runtime_error::runtime_error;
};

// The process's one subscription to CUPTI's driver callbacks.
class Cupti {
 public:
  using Callback = void (*)(void* user, int domain, std::uint32_t id, const CallbackData* data);

  // Throws std::runtime_error, with the reason, if there is no subscription to be had.
  Cupti(const std::string& library_path, Callback callback);
  ~Cupti();
  Cupti(const Cupti&) = delete;
  Cupti& operator=(const Cupti&) = delete;

  // False for a call that is newer than this CUPTI.
  bool watch(std::uint32_t id);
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
