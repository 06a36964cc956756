#include "driver/cupti.h"

#include <dlfcn.h>

#include <stdexcept>

namespace oversub {
namespace {

constexpr int kDriverApiDomain = 1;
constexpr int kMultipleSubscribers = 39;

template <class Function>
void resolve(void* library, const char* symbol, Function*& entry) {
  entry = reinterpret_cast<Function*>(dlsym(library, symbol));
  if (!entry) throw std::runtime_error(std::string("CUPTI lacks ") + symbol);
}

}  // namespace

Cupti::Cupti(const std::string& library_path, Callback callback) {
  if (library_path.empty()) {
    throw std::runtime_error("CUPTI is not installed (pip install nvidia-cuda-cupti)");
  }
  void* library = dlopen(library_path.c_str(), RTLD_NOW | RTLD_LOCAL);
  if (!library) throw std::runtime_error(std::string("CUPTI does not load (") + dlerror() + ")");

  int (*subscribe)(void**, Callback, void*);
  int (*result_name)(int, const char**);
  resolve(library, "cuptiSubscribe", subscribe);
  resolve(library, "cuptiGetResultString", result_name);
  resolve(library, "cuptiEnableCallback", enable_);
  resolve(library, "cuptiUnsubscribe", unsubscribe_);

  const int status = subscribe(&subscriber_, callback, nullptr);
  if (status == kMultipleSubscribers) throw std::runtime_error("a profiler holds CUPTI");
  if (status != 0) {
    const char* name = "an unknown error";
    result_name(status, &name);
    throw std::runtime_error(std::string("cuptiSubscribe failed with ") + name);
  }
}

Cupti::~Cupti() { unsubscribe_(subscriber_); }

bool Cupti::watch(std::uint32_t id) { return enable_(1, subscriber_, kDriverApiDomain, id) == 0; }

}  // namespace oversub
