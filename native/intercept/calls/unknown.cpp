// Calls whose arguments we cannot decode, most of them newer than oversub.
#include "intercept/calls/unknown.h"

#include <sys/uio.h>
#include <unistd.h>

#include <set>

#include "base/notice.h"
#include "intercept/call.h"

namespace oversub {
namespace {

// CUPTI does not say how long a call's arguments are. Launches have the longest so far.
constexpr std::size_t kArgumentsSize = 64;
constexpr std::size_t kWordsInStruct = 32;
constexpr std::size_t kMostStructs = 64;

// As much as is readable there, since it may be no address at all.
void append_words_at(std::uint64_t address, std::size_t count, std::vector<std::uint64_t>& words) {
  std::vector<std::uint64_t> read(count);
  const iovec to{read.data(), count * sizeof read[0]};
  // The kernel stops only between two ranges.
  const std::size_t in_page = std::min<Bytes>(to.iov_len, 4096 - address % 4096);
  const iovec from[] = {{reinterpret_cast<void*>(address), in_page},
                        {reinterpret_cast<void*>(address + in_page), to.iov_len - in_page}};
  const ssize_t size = process_vm_readv(getpid(), &to, 1, from, 2, 0);
  if (size > 0) words.insert(words.end(), read.begin(), read.begin() + size / sizeof read[0]);
}

void say_once(const char* name) {
  static std::mutex mutex;
  static auto& said = *new std::set<std::string>;
  std::lock_guard lock(mutex);
  if (!said.insert(name).second) return;
  alert(std::string(name) +
        " is a driver call that this version of oversub does not know. When it is given paged "
        "memory, it waits for the GPU to finish, which is slow. Upgrade oversub");
}

std::vector<Extent> allocations_at(const std::vector<CUdeviceptr>& addresses) {
  std::set<Extent> found;
  for (const CUdeviceptr address : addresses) {
    if (const auto whole = pagers().extent_of(address)) found.insert(*whole);
  }
  return {found.begin(), found.end()};
}

// Its stream is unknown too, so its memory stays in place until all work has finished.
void run_alone(Call& call, void* params) {
  const auto allocations = allocations_at(paged_addresses_in(params, kArgumentsSize));
  if (allocations.empty()) return;
  say_once(call.name);
  for (const Extent& whole : allocations) call.operands.add_range(whole);
  // Waiting would break a capture, and the call may be part of it.
  if (!call.keep_operands() || Fences::capturing()) return;
  call.at_exit = [allocations](CUresult& result) {
    const OwnCalls own;
    CUresult status = driver().cuCtxSynchronize();
    if (status == CUDA_SUCCESS) status = failure::poisoned();
    if (result == CUDA_SUCCESS) result = status;
    for (const Extent& whole : allocations) {
      if (Pager* pager = pagers().at(whole.address)) pager->unkeep(whole);
    }
  };
}

// The driver remembers the address, and uses it where no call shows it.
void keep_for_good(Call& call, const std::vector<CUdeviceptr>& addresses) {
  for (const Extent& whole : allocations_at(addresses)) call.operands.add_range(whole);
  static_cast<void>(call.keep_operands());
}

void add_stored_addresses(Handlers& handlers) {
  const auto texture = [](Call& call, auto& params) { keep_for_good(call, {params.dptr}); };
  OVERSUB_ON(kPaged, cuTexRefSetAddress_v2, texture);
  OVERSUB_ON(kPaged, cuTexRefSetAddress2D_v2, texture);
  OVERSUB_ON(kPaged, cuTexRefSetAddress2D_v3, texture);

  const auto parameter = [](Call& call, auto& params) {
    std::vector<std::uint64_t> words;
    append_words_at(reinterpret_cast<std::uint64_t>(params.ptr), params.numbytes / 8, words);
    keep_for_good(call, {words.begin(), words.end()});
  };
  OVERSUB_ON(kPaged, cuParamSetv, parameter);

  const auto bind = [](Call& call, void* params) {
    keep_for_good(call, paged_addresses_in(params, kArgumentsSize));
  };
  for (const unsigned id : {unsigned{CUPTI_DRIVER_TRACE_CBID_cuMulticastBindAddr},
                            unsigned{CUPTI_DRIVER_TRACE_CBID_cuMulticastBindAddr_v2},
                            unsigned{CUPTI_DRIVER_TRACE_CBID_cuLogicalEndpointBindAddr}}) {
    handlers.add_undecoded(id, bind);
  }
}

}  // namespace

std::vector<CUdeviceptr> paged_addresses_in(const void* arguments, std::size_t size) {
  std::vector<std::uint64_t> words;
  append_words_at(reinterpret_cast<std::uint64_t>(arguments), size / 8, words);
  std::vector<CUdeviceptr> paged;
  std::set<std::uint64_t> followed;
  for (std::size_t index = 0; index < words.size(); ++index) {
    const std::uint64_t word = words[index];
    if (pagers().at(word)) {
      paged.push_back(word);
    } else if (word >= 64 * kKiB && word >> 47 == 0 && word % 8 == 0 &&
               followed.size() < kMostStructs && followed.insert(word).second) {
      append_words_at(word, kWordsInStruct, words);
    }
  }
  return paged;
}

void add_unknown_handlers(Handlers& handlers) {
  add_stored_addresses(handlers);
  handlers.add_undecoded(CUPTI_DRIVER_TRACE_CBID_cuLaunchCooperativeKernelMultiDevice, run_alone);
  for (unsigned id = CUPTI_DRIVER_TRACE_CBID_SIZE; id < kCallIds; ++id) {
    const Handlers::Entry& entry = handlers.entries()[id];
    if (!entry.enter && !entry.decode && std::ranges::count(kHarmlessNewerCalls, id) == 0) {
      handlers.add_undecoded(id, run_alone);
    }
  }
}

}  // namespace oversub
