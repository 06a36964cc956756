#include "intercept/operands/kernels.h"

#include <algorithm>
#include <array>
#include <atomic>
#include <cstring>
#include <mutex>
#include <string_view>
#include <unordered_map>

#include "driver/driver.h"
#include "intercept/operands/multi_tensor.h"
#include "intercept/operands/nccl_work.h"
#include "intercept/operands/single_pass.h"

namespace oversub {
namespace {

constexpr std::uint64_t kMostThreadsOfSmallKernel = 32768;

struct Kernel {
  CUfunction function = nullptr;
  const void* module = nullptr;
  std::vector<std::size_t> argument_sizes;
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

// The size of one parameter. The driver gives these errors past the last one, and for the other
// kind of handle. After any other, the list would be cut short and operands missed.
template <class Query, class Handle>
std::optional<std::size_t> parameter_size(Query query, Handle handle, std::size_t index) {
  for (int attempt = 0; attempt < 3; ++attempt) {
    std::size_t offset, size;
    const CUresult status = query(handle, index, &offset, &size);
    if (status == CUDA_SUCCESS) return size;
    if (status == CUDA_ERROR_INVALID_VALUE || status == CUDA_ERROR_INVALID_HANDLE) break;
  }
  return std::nullopt;
}

const void* module_of(CUfunction function, bool may_be_function) {
  CUmodule module;
  CUlibrary library;
  if (may_be_function && driver().cuFuncGetModule(&module, function) == CUDA_SUCCESS) return module;
  const auto as_kernel = reinterpret_cast<CUkernel>(function);
  return driver().cuKernelGetLibrary(&library, as_kernel) == CUDA_SUCCESS ? library : nullptr;
}

Kernel describe(CUfunction function) {
  const OwnCalls own;
  const Driver& cu = driver();
  const auto as_kernel = reinterpret_cast<CUkernel>(function);
  const bool is_function = parameter_size(cu.cuFuncGetParamInfo, function, 0).has_value();

  Kernel kernel{function};
  for (std::size_t index = 0;; ++index) {
    const auto size = is_function ? parameter_size(cu.cuFuncGetParamInfo, function, index)
                                  : parameter_size(cu.cuKernelGetParamInfo, as_kernel, index);
    if (!size) break;
    kernel.argument_sizes.push_back(*size);
  }
  if (kernel.argument_sizes.empty()) return kernel;
  kernel.module = module_of(function, is_function);

  CUdevice device = 0;
  cu.cuCtxGetDevice(&device);
  cu.cuDeviceGetAttribute(&kernel.multiprocessors, CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT,
                          device);
  int shared = 0;
  const char* symbol = nullptr;
  if (is_function) {
    cu.cuFuncGetAttribute(&shared, CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES, function);
    cu.cuFuncGetAttribute(&kernel.stack_bytes, CU_FUNC_ATTRIBUTE_LOCAL_SIZE_BYTES, function);
    cu.cuFuncGetName(&symbol, function);
  } else {
    cu.cuKernelGetAttribute(&shared, CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES, as_kernel, device);
    cu.cuKernelGetAttribute(&kernel.stack_bytes, CU_FUNC_ATTRIBUTE_LOCAL_SIZE_BYTES, as_kernel,
                            device);
    cu.cuKernelGetName(&symbol, as_kernel);
  }
  kernel.has_shared_memory = shared > 0;
  const std::string_view name = symbol ? symbol : "";
  kernel.single_pass = is_single_pass(name, kernel.argument_sizes);
  kernel.nccl = nccl_layout_of(name, kernel.argument_sizes);
  kernel.multi_tensor = MultiTensorLayout::recognise(name, kernel.argument_sizes[0]);
  return kernel;
}

const Kernel& look_up(CUfunction function) {
  Cache& known = cache();
  std::unique_lock lock(known.mutex);
  if (!known.loaded.contains(function)) {
    lock.unlock();
    const Kernel kernel = describe(function);
    // No arguments may also mean that the driver failed to say, so that is not remembered.
    static const Kernel& without_arguments = *new Kernel;
    if (kernel.argument_sizes.empty()) return without_arguments;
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
  if (!kernel || kernel->function != launch.function) kernel = &look_up(launch.function);
  KernelTraits traits = scan_with(*kernel, launch, words);
  if (kernel->argument_sizes.empty()) {
    const OwnCalls own;
    traits.module = module_of(launch.function, true);
  }
  return traits;
}

void forget_kernels() {
  std::lock_guard lock(cache().mutex);
  cache().loaded.clear();
  std::ranges::fill(cache().recents, nullptr);
}

}  // namespace oversub
