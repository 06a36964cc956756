#include "entry/frameworks/torch_kernels.h"

#include <mutex>
#include <optional>
#include <vector>

#include "entry/frameworks/jump_slots.h"

namespace oversub::torch_kernels {
namespace {

// c10::DispatchKeyExtractor::setOperatorHasFallthroughForKey, which every registration calls. For a
// key that no backend owns, it sets one bit in the operator's mask and in each backend's.
constexpr const char* kSetterSymbol =
    "_ZN3c1020DispatchKeyExtractor31setOperatorHasFallthroughForKeyENS_11DispatchKeyEb";
void (*g_set_fallthrough)(void* extractor, std::uint16_t key, bool has_fallthrough);

struct Kernel {
  Group group;
  std::uint16_t key;
  void* extractor = nullptr;
};

// Other keys' bits share the word, so PyTorch's own changes take the lock too.
std::mutex g_kernels_mutex;
thread_local std::optional<Kernel> t_being_added;

// Never destroyed, since PyTorch unregisters kernels at exit.
std::vector<Kernel>& added_kernels() {
  static auto* const kernels = new std::vector<Kernel>;
  return *kernels;
}

void note_fallthrough(void* extractor, std::uint16_t key, bool has_fallthrough) {
  const std::scoped_lock lock(g_kernels_mutex);
  g_set_fallthrough(extractor, key, has_fallthrough);
  std::vector<Kernel>& kernels = added_kernels();
  if (!has_fallthrough && t_being_added && t_being_added->key == key) {
    kernels.push_back({t_being_added->group, key, extractor});
  } else if (has_fallthrough && !kernels.empty() && kernels.front().key == key) {
    // It may have been unregistered.
    std::erase_if(kernels, [&](const Kernel& kernel) { return kernel.extractor == extractor; });
  }
}

}  // namespace

void add(Group group, std::uint16_t key, FunctionRef<void()> register_kernel) {
  [[maybe_unused]] static const bool is_redirected =
      redirect_import("libtorch_cpu.so", kSetterSymbol, reinterpret_cast<void*>(note_fallthrough),
                      reinterpret_cast<void**>(&g_set_fallthrough));
  struct Adding {
    ~Adding() { t_being_added.reset(); }
  } adding;
  t_being_added = Kernel{group, key};
  register_kernel();
}

void set_enabled(Group group, bool enabled) {
  const std::scoped_lock lock(g_kernels_mutex);
  for (const Kernel& kernel : added_kernels()) {
    if (kernel.group == group) g_set_fallthrough(kernel.extractor, kernel.key, !enabled);
  }
}

}  // namespace oversub::torch_kernels
