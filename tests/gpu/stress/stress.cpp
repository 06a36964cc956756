// stress KERNELS.ptx SEED STEPS MODE
//
// Several threads allocate, launch, copy, hint and free at random through all three tiers while the
// budgets change. Every byte is checked, and the pager's invariants are after every step. The seed
// fixes what each thread does, but not how they interleave. MODE is `tight`, `torture`, or `roomy`,
// in which the data mostly fits, so that calls keep entering and leaving the pager's fast path. In
// `two-gpus` it is tight, half of the threads are on each GPU, and all read arrays of both. In
// `racing` it is tight, and calls first race with the eviction of their operand.
#include <cstdio>
#include <fstream>
#include <sstream>
#include <thread>

#include "entry/runtime/runtime.h"
#include "racing.h"
#include "worker.h"

extern "C" std::int64_t simCounter(const char* name);

namespace stress {
namespace {

using namespace oversub;

constexpr int kThreads = 4;
constexpr Bytes kChunk = 4 * kMiB;
constexpr Bytes kLeastDevice = 12 * kMiB, kMostDevice = 32 * kMiB, kAmpleDevice = 400 * kMiB;
constexpr Bytes kLeastHost = 44 * kMiB, kMostHost = 60 * kMiB;

// Without mapped host memory, the GPU alone must hold each thread's kept array and a call's two.
Bytes more_device() {
  const char* maps_host = std::getenv("SIM_HOST_NUMA");
  return maps_host && *maps_host == '0' ? 24 * kMiB : 0;
}

// A second pager has spare frames of its own.
Bytes more_host(std::string_view mode) { return mode == "two-gpus" ? 3 * kChunk : 0; }

void require(bool holds, const char* expectation) {
  if (!holds) fail(std::string("expected that ") + expectation);
}

void audit() {
  pagers().for_each([](Pager& pager) {
    if (const std::string broken = pager.audit(); !broken.empty()) fail("not true: " + broken);
  });
}

void set_budgets(std::mt19937_64& random, std::string_view mode) {
  const auto between = [&](Bytes least, Bytes most) { return least + random() % (most - least); };
  Ledger::instance().host.set_limit(between(kLeastHost, kMostHost) + more_host(mode));
  Ledger::instance().spill.set_limit(kGiB);
  runtime::start({.device_budget =
                      Amount{mode == "roomy" ? kAmpleDevice
                                             : between(kLeastDevice, kMostDevice) + more_device()},
                  .spill_dir = ".",
                  .chunk_size = kChunk,
                  .prefetch = random() % 4 > 0,
                  .torture = mode == "torture"},
                 std::getenv("OVERSUB_CUPTI_LIBRARY"));
}

CUmodule load_kernels(const char* path) {
  std::stringstream text;
  text << std::ifstream(path).rdbuf();
  CUmodule module;
  CU(cuModuleLoadData(&module, text.str().c_str()));
  return module;
}

void free_all(const std::vector<Array>& arrays) {
  for (const Array& array : arrays) CU(cuMemFree(array.address));
}

void race(const Array& array, std::uint64_t seed, int races) {
  Extent rival{0, round_down(pagers().first()->device_limit(), kGranule) - kGranule};
  CU(cuMemAlloc(&rival.address, rival.size));
  std::printf("calls overtook %d moves\n", race_with_evictions(array, rival, seed, races));
  CU(cuMemFree(rival.address));
}

void check_the_books(std::string_view mode, int gpus) {
  const bool roomy = mode == "roomy";
  // Stream-ordered frees finish in the background.
  for (const Instant start = Clock::now(); since(start) < 30s; std::this_thread::sleep_for(1ms)) {
    if (GpuRegistry::instance().stats().allocated == 0 && Ledger::instance().spill.used() == 0)
      break;
  }
  audit();
  const PagerStats stats = GpuRegistry::instance().stats();
  require(stats.allocated == 0 && Ledger::instance().spill.used() == 0, "all is given back");
  require(stats.moved.to_device > 0 && (roomy || stats.moved.from_spill > 0),
          "the tiers were used");
  require(Bytes(simCounter("device_peak")) <=
              gpus * (roomy ? kAmpleDevice : kMostDevice + more_device()),
          "the GPU stayed in its budget");
  require(Bytes(simCounter("host_peak")) <= kMostHost + more_host(mode) + kMiB,
          "the host stayed in its budget");
  require(simCounter("context_syncs") == 0, "nobody synchronised the context");
  std::printf("to the GPU %s, to the host %s, to the file %s\n",
              format_bytes(stats.moved.to_device).c_str(),
              format_bytes(stats.moved.to_host).c_str(),
              format_bytes(stats.moved.to_spill).c_str());
}

void run(const char* ptx, std::uint64_t seed, int steps, std::string_view mode) {
  std::mt19937_64 random(seed);
  set_budgets(random, mode);
  CU(cuInit(0));
  const int gpus = mode == "two-gpus" ? 2 : 1;
  std::vector<CUcontext> contexts(gpus);
  std::vector<CUmodule> kernels;
  std::vector<Array> shared;
  for (int gpu = 0; gpu < gpus; ++gpu) {
    CU(cuDevicePrimaryCtxRetain(&contexts[gpu], gpu));
    CU(cuCtxSetCurrent(contexts[gpu]));
    Worker maker(random(), kernels.emplace_back(load_kernels(ptx)), {});
    for (int count = 0; count < 3; ++count) maker.allocate();
    std::ranges::copy(maker.finish(), std::back_inserter(shared));
  }
  for (int gpu = 0; gpus > 1 && gpu < gpus; ++gpu) {
    CU(cuCtxSetCurrent(contexts[gpu]));
    CU(cuCtxEnablePeerAccess(contexts[1 - gpu], 0));
  }
  if (mode == "racing") race(shared.front(), random(), steps / 2);

  std::atomic<int> running = kThreads;
  std::vector<std::jthread> threads;
  for (int index = 0; index < kThreads; ++index) {
    threads.emplace_back([&, gpu = index % gpus, own_seed = random()] {
      CU(cuCtxSetCurrent(contexts[gpu]));
      Worker worker(own_seed, kernels[gpu], shared);
      for (int step = 0; step < steps; ++step) {
        worker.step();
        audit();
      }
      free_all(worker.finish());
      --running;
    });
  }
  while (running > 0) {
    std::this_thread::sleep_for(random() % 100 * 1ms);
    set_budgets(random, mode);
  }
  threads.clear();
  free_all(shared);
  check_the_books(mode, gpus);
}

}  // namespace
}  // namespace stress

int main(int count, char** arguments) {
  if (count != 5)
    stress::fail("usage: stress KERNELS.ptx SEED STEPS tight|torture|roomy|two-gpus|racing");
  stress::run(arguments[1], std::stoull(arguments[2]), std::stoi(arguments[3]), arguments[4]);
}
