#include "driver/cupti.h"

#include <dlfcn.h>

#include <stdexcept>

#include "driver/driver.h"

namespace oversub {
namespace {

constexpr int kMultipleSubscribers = 39;

template <class Function>
void resolve(void* library, const char* symbol, Function*& entry) {
  entry = reinterpret_cast<Function*>(dlsym(library, symbol));
  if (!entry) throw std::runtime_error(std::string("CUPTI lacks ") + symbol);
}

// From CUDA 13 on it is MMmmpp, and before that a count.
int cuda_version_of(std::uint32_t cupti_version) {
  constexpr std::uint32_t kFirstOfCuda12 = 18;
  if (cupti_version >= 130000) return cupti_version / 10000 * 1000 + cupti_version / 100 % 100 * 10;
  return (cupti_version >= kFirstOfCuda12 ? 12000 : 11000) + kAnyMinorVersion;
}

}  // namespace

std::string Cupti::how_to_install() {
  return driver().version < 13000 ? "pip install nvidia-cuda-cupti-cu12"
                                  : "pip install --upgrade nvidia-cuda-cupti";
}

Cupti::Cupti(const std::string& library_path, Callback callback) {
  if (library_path.empty()) {
    throw UnsuitableCupti("CUPTI is not installed (" + how_to_install() + ")");
  }
  void* library = dlopen(library_path.c_str(), RTLD_NOW | RTLD_LOCAL);
  if (!library) throw std::runtime_error(std::string("CUPTI does not load (") + dlerror() + ")");

  int (*subscribe)(void**, Callback, void*);
  int (*result_name)(int, const char**);
  resolve(library, "cuptiSubscribe", subscribe);
  resolve(library, "cuptiGetResultString", result_name);
  resolve(library, "cuptiEnableCallback", enable_);
  resolve(library, "cuptiUnsubscribe", unsubscribe_);
  int (*get_version)(std::uint32_t*);
  resolve(library, "cuptiGetVersion", get_version);
  std::uint32_t version = 0;
  cuda_version_ = get_version(&version) == 0 ? cuda_version_of(version) : driver().version;
  if (driver().version > 0 && cuda_version_ / 1000 > driver().version / 1000) {
    throw UnsuitableCupti("CUPTI " + format_cuda_version(cuda_version_) +
                          " does not work with the driver of CUDA " +
                          format_cuda_version(driver().version) + " (" + how_to_install() + ")");
  }

  const int status = subscribe(&subscriber_, callback, nullptr);
  if (status == kMultipleSubscribers) throw std::runtime_error("a profiler holds CUPTI");
  if (status != 0) {
    const char* name = "an unknown error";
    result_name(status, &name);
    throw std::runtime_error(std::string("cuptiSubscribe failed with ") + name);
  }
}

Cupti::~Cupti() { unsubscribe_(subscriber_); }

bool Cupti::watch(std::uint32_t id) { return enable_(1, subscriber_, kCalls, id) == 0; }

bool Cupti::watch_modules() {
  return enable_(1, subscriber_, kResources, ModuleData::kLoaded) == 0 &&
         enable_(1, subscriber_, kResources, ModuleData::kUnloading) == 0;
}

}  // namespace oversub
