#include "intercept/operands/kernels.h"

#include <algorithm>
#include <array>
#include <atomic>
#include <cstring>
#include <mutex>
#include <string_view>
#include <unordered_map>

#include "base/notice.h"
#include "driver/capabilities.h"
#include "gpu/pagers.h"
#include "intercept/operands/multi_tensor.h"
#include "intercept/operands/nccl_work.h"
#include "intercept/operands/signature.h"
#include "intercept/operands/single_pass.h"

namespace oversub {
namespace {

constexpr std::uint64_t kMostThreadsOfSmallKernel = 32768;

struct Kernel {
  CUfunction function = nullptr;
  const void* module = nullptr;
  ParameterSizes argument_sizes;
  bool is_opaque = false;  // Its arguments cannot be read.
  int multiprocessors = 1;
  int stack_bytes = 0;
  bool single_pass = false;
  bool has_shared_memory = false;
  NcclLayout nccl = NcclLayout::kNone;
  std::optional<MultiTensorLayout> multi_tensor;

  bool operator==(const Kernel&) const = default;
};

struct Cache {
  // A launch finds its kernel here with no lock, so no Kernel is ever changed or destroyed.
  std::atomic<const Kernel*>& recent(CUfunction function) {
    return recents[reinterpret_cast<std::uintptr_t>(function) * 0x9e3779b97f4a7c15 >> 54];
  }

  std::array<std::atomic<const Kernel*>, 1024> recents{};
  std::mutex mutex;
  std::unordered_map<CUfunction, const Kernel*> loaded;
  std::unordered_multimap<CUfunction, Kernel> ever_seen;
};

Cache& cache() {
  static Cache& instance = *new Cache;
  return instance;
}

void tell_of_opaque_kernel(const std::string& name) {
  static constinit std::atomic<bool> told{false};
  if (told.exchange(true)) return;
  notice("the parameters of the kernel " + name +
         " are not known, so all GPU data is paged in for it and for others like it. Start " +
         "oversub before the first use of the GPU, or install driver 550 or newer");
}

Kernel describe(const KernelLaunch& launch) {
  const OwnCalls own;
  const Driver& cu = driver();
  const CUfunction function = launch.function;
  const auto as_kernel = reinterpret_cast<CUkernel>(function);
  const auto [name, sizes, module, is_function] = signature_of(function, launch.name);

  Kernel kernel{function, module, sizes.value_or(ParameterSizes{}), !sizes};
  if (kernel.is_opaque) tell_of_opaque_kernel(name);
  if (kernel.argument_sizes.empty()) return kernel;

  CUdevice device = 0;
  cu.cuCtxGetDevice(&device);
  cu.cuDeviceGetAttribute(&kernel.multiprocessors, CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT,
                          device);
  int shared = 0;
  if (is_function) {
    cu.cuFuncGetAttribute(&shared, CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES, function);
    cu.cuFuncGetAttribute(&kernel.stack_bytes, CU_FUNC_ATTRIBUTE_LOCAL_SIZE_BYTES, function);
  } else {
    cu.cuKernelGetAttribute(&shared, CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES, as_kernel, device);
    cu.cuKernelGetAttribute(&kernel.stack_bytes, CU_FUNC_ATTRIBUTE_LOCAL_SIZE_BYTES, as_kernel,
                            device);
  }
  kernel.has_shared_memory = shared > 0;
  kernel.single_pass = is_single_pass(name, kernel.argument_sizes);
  kernel.nccl = nccl_layout_of(name, kernel.argument_sizes);
  kernel.multi_tensor = MultiTensorLayout::recognise(name, kernel.argument_sizes[0]);
  return kernel;
}

const Kernel& look_up(const KernelLaunch& launch, Kernel& unremembered) {
  const CUfunction function = launch.function;
  Cache& known = cache();
  std::unique_lock lock(known.mutex);
  if (!known.loaded.contains(function)) {
    lock.unlock();
    const Kernel kernel = describe(launch);
    // No arguments may also mean that the driver failed to say, so that is not remembered.
    if (kernel.argument_sizes.empty() && uses_parameter_info()) return unremembered = kernel;
    lock.lock();
    const auto [first, last] = known.ever_seen.equal_range(function);
    auto same = std::find_if(first, last, [&](const auto& each) { return each.second == kernel; });
    if (same == last) same = known.ever_seen.emplace(function, kernel);
    known.loaded[function] = &same->second;
  }
  return *(known.recent(function) = known.loaded[function]);
}

// Without a branch for each word: the unused parts of a struct hold anything, and defeat
// prediction.
void scan(const void* data, std::size_t size, std::vector<std::uint64_t>& words) {
  constexpr std::uint64_t kLowest = std::uint64_t{1} << 32, kEnd = std::uint64_t{1} << 57;
  std::array<std::uint64_t, 128> found;
  for (const auto* next = static_cast<const std::byte*>(data); size >= 8;) {
    const std::size_t batch = std::min(size / 8, found.size());
    std::size_t count = 0;
#pragma GCC unroll 4
    for (std::size_t index = 0; index < batch; ++index) {
      std::uint64_t word;
      std::memcpy(&word, next + 8 * index, 8);
      found[count] = word;
      count += word - kLowest < kEnd - kLowest;
    }
    for (const std::uint64_t word : std::span(found).first(count)) words.push_back(word);
    next += 8 * batch, size -= 8 * batch;
  }
}

KernelTraits scan_with(const Kernel& kernel, const KernelLaunch& launch,
                       std::vector<std::uint64_t>& words) {
  if (launch.arguments && kernel.is_opaque) {
    pagers().for_each([&](Pager& pager) { pager.append_addresses(words); });
    return {.id = launch.function, .module = kernel.module};
  }
  if (launch.arguments) {
    for (std::size_t index = 0; index < kernel.argument_sizes.size(); ++index) {
      const void* argument = launch.arguments[index];
      if (index == 0 && kernel.multi_tensor &&
          kernel.multi_tensor->read(argument, launch.blocks, words)) {
        continue;
      }
      if (argument) scan(argument, kernel.argument_sizes[index], words);
    }
  } else if (launch.extra) {
    const auto packed = packed_arguments(launch.extra);
    scan(packed.data(), packed.size(), words);
  }
  if (kernel.nccl != NcclLayout::kNone) scan_nccl_queue(kernel.nccl, launch, words);
  const std::uint64_t threads = launch.blocks * launch.threads_per_block;
  const bool alone = launch.shared_bytes == 0 && !kernel.has_shared_memory && !kernel.multi_tensor;
  const bool small = alone && threads <= kMostThreadsOfSmallKernel;
  // A grid that was cut to the size of the GPU loops over its data.
  const bool loops = !small && launch.blocks % kernel.multiprocessors == 0;
  return {alone && !loops,
          kernel.single_pass,
          threads,
          static_cast<std::uint64_t>(kernel.stack_bytes),
          launch.function,
          kernel.module,
          kernel.multi_tensor && !kernel.multi_tensor->is_fused_optimizer()};
}

}  // namespace

std::span<const std::byte> packed_arguments(void** extra) {
  const std::byte* buffer = nullptr;
  std::size_t size = 0;
  for (; *extra != CU_LAUNCH_PARAM_END; extra += 2) {
    if (extra[0] == CU_LAUNCH_PARAM_BUFFER_POINTER) buffer = static_cast<std::byte*>(extra[1]);
    if (extra[0] == CU_LAUNCH_PARAM_BUFFER_SIZE) size = *static_cast<std::size_t*>(extra[1]);
  }
  return {buffer, buffer ? size : 0};
}

KernelTraits scan_arguments(const KernelLaunch& launch, std::vector<std::uint64_t>& words) {
  if (!launch.function) return {};
  const Kernel* kernel = cache().recent(launch.function).load(std::memory_order_acquire);
  if (kernel && kernel->function == launch.function) return scan_with(*kernel, launch, words);
  Kernel unremembered;
  return scan_with(look_up(launch, unremembered), launch, words);
}

void forget_kernels() {
  std::lock_guard lock(cache().mutex);
  cache().loaded.clear();
  std::ranges::fill(cache().recents, nullptr);
}

}  // namespace oversub
