#include <algorithm>
#include <map>

#include "gpu/registry.h"
#include "observe/attribution/breakdown.h"
#include "observe/attribution/contexts.h"
#include "observe/attribution/origin.h"

namespace oversub::attribution {
namespace {

using enum Part::Basis;

// What the program's allocations take of one GPU.
struct Shares {
  Bytes live = 0, cached = 0, fragments = 0, elsewhere = 0, managed = 0;
  bool is_exact = true;
  std::map<std::string_view, Bytes> libraries, unpaged;
  Bytes spare_frames = 0, own_buffers = 0;

  bool empty() const {
    return live + cached + elsewhere + managed == 0 && libraries.empty() && unpaged.empty();
  }
};

bool holds_arrays(const Holding& holding) {
  return holding.pool != Pool::kNone || holding.library == kTheProgram ||
         holding.library == kCupyName || holding.library == kTorchName;
}

void add_share(Shares& shares, const Holding& holding, Bytes whole, Bytes on_gpu) {
  shares.elsewhere += whole - on_gpu;
  if (!holds_arrays(holding)) return void(shares.libraries[holding.library] += on_gpu);
  const auto live = static_cast<Bytes>(__uint128_t{on_gpu} * holding.live / holding.size);
  shares.live += live;
  shares.cached += on_gpu - live;
  if (holding.live > 0) shares.fragments += on_gpu - live;
  const bool is_divided = holding.live > 0 && holding.live < holding.size;
  shares.is_exact &= holding.is_exact && !(is_divided && on_gpu > 0 && on_gpu < whole);
}

Shares shares_of(CUdevice device) {
  std::deque<Holding> all = holdings();
  std::erase_if(all, [&](const Holding& each) { return each.device != device || each.size == 0; });
  Shares shares;
  GpuRegistry& gpus = GpuRegistry::instance();
  bool is_paged = false;
  gpus.for_each_pager([&](Pager& pager) {
    if (pager.gpu().device() != device) return;
    is_paged = true;
    Bytes placed = 0;
    std::erase_if(all, [&](const Holding& each) {
      const std::optional<Extent> paged = pager.table().extent_of(each.address);
      if (!paged) return false;
      const Bytes on_gpu = pager.footprint({&*paged, 1}, Tier::kDevice);
      add_share(shares, each, paged->size, on_gpu);
      placed += on_gpu;
      return true;
    });
    const Pager::Frames frames = pager.frames();
    // Without the hook, allocations go unseen.
    if (!gpus.hooked()) shares.live += excess(frames.homes_on_device, placed);
    shares.cached += frames.cached_on_device;
    shares.spare_frames = frames.spare_on_device;
    shares.own_buffers = kGranule;
  });

  const KeepAlive alive;
  ManagedMemory* memory = gpus.managed();
  bool has_managed = false;
  for (const Holding& each : all) {
    if (each.kind == Allocation::Kind::kManaged) continue;  // Only the driver knows where it is.
    if (memory && memory->allocation_at(each.address)) {
      has_managed = true;
      continue;
    }
    const bool could_not_be_paged =
        each.kind == Allocation::Kind::kHandle ||
        (each.kind == Allocation::Kind::kOrdered && each.size >= kSmallestPaged);
    if (is_paged && could_not_be_paged && each.pool == Pool::kNone) {
      shares.unpaged[each.library] += each.size;
      continue;
    }
    const bool is_rounded = each.kind == Allocation::Kind::kPlain && each.size > kMiB;
    const Bytes whole = is_rounded ? round_up(each.size, kGranule) : each.size;
    add_share(shares, each, whole, whole);
  }
  if (has_managed) shares.managed = memory->stats().device_used;
  return shares;
}

void add_allocations(Breakdown& gpu, const Shares& shares, const ContextState& context) {
  const Part::Basis basis = shares.is_exact ? kMeasured : kEstimated;
  const auto if_any = [](Bytes size, const char* text) {
    return size > 0 ? format_bytes(size) + text : "";
  };
  gpu.add("live arrays", shares.live, basis, if_any(shares.elsewhere, " more is off the GPU"));
  gpu.add("managed memory", shares.managed, kEstimated, "where oversub last sent it");
  gpu.add("pool caches", shares.cached, basis,
          if_any(shares.fragments, " of it is fragments between live arrays"));
  gpu.add("the driver's pool cache", context.cached_by_driver, kMeasured, "of cudaMallocAsync");
  for (const auto& [library, size] : shares.libraries) {
    gpu.add(std::string(library), size, kMeasured, "allocated by this library");
  }
  for (const auto& [library, size] : shares.unpaged) {
    gpu.add(std::string(library) + ", not paged", size, kMeasured,
            "it counts against the device budget");
  }
  gpu.add("oversub's spare frames", shares.spare_frames, kMeasured, "cached, or being filled");
  gpu.add("oversub's buffers", shares.own_buffers, kEstimated);
}

void add_context(Breakdown& gpu, const ContextState& context) {
  const Bytes threads = resident_threads(gpu.device);
  const ContextLimits& limits = context.limits;
  gpu.add("loaded code", context.code, kEstimated, "by the free memory before and after loads");
  gpu.add("kernels' stack", limits.stack * threads, kEstimated,
          std::to_string(limits.stack) + " B for each of " + std::to_string(threads) + " threads" +
              (context.stack_cause.empty() ? "" : ", because of " + context.stack_cause));
  if (limits.stack == 0) return;
  gpu.parts.push_back({"device heap", static_cast<std::int64_t>(context.heap), kEstimated,
                       context.heap > 0
                           ? "for malloc in kernels"
                           : format_bytes(limits.heap) + " once a kernel calls malloc"});
  gpu.parts.push_back({"printf buffer", 0, kEstimated,
                       "its " + format_bytes(limits.printf) + " lie in host memory"});
}

// What the context took when it was made. Others' share of the GPU then may have gone unread, and
// is taken to be what it is now.
std::optional<Bytes> first_size(const ContextState& context, Bytes used, std::optional<Bytes> own) {
  if (context.at_first) return context.at_first;
  if (!own || !context.used_at_first) return std::nullopt;
  const Bytes size = excess(*context.used_at_first, excess(used, *own));
  return size > 0 && size <= *own ? std::optional(size) : std::nullopt;
}

std::string list_processes(const std::map<unsigned, Bytes>& processes) {
  if (processes.empty()) return "none is listed: the driver itself, or other containers";
  const auto largest =
      std::ranges::max_element(processes, {}, [](const auto& each) { return each.second; });
  return std::to_string(processes.size()) + " listed; process " + std::to_string(largest->first) +
         " has " + format_bytes(largest->second);
}

std::string title_of(CUdevice device) {
  char name[96] = "";
  driver().cuDeviceGetName(name, sizeof name, device);
  return "GPU " + std::to_string(device) + " (" + printable(name) + ")";
}

struct GpuInUse {
  CUdevice device;
  ContextState context;
  Shares shares;

  bool is_idle() const { return shares.empty() && !context.has_launched; }
};

Breakdown break_down(const GpuInUse& in_use, bool is_stray) {
  const auto& [device, context, shares] = in_use;
  std::optional<NvmlReading> nvml = read_nvml(device);
  const Bytes total = context.total.value_or(0);
  Breakdown gpu{title_of(device), device, nvml ? nvml->used : total - context.free.value_or(0),
                nvml ? nvml->total : total, nvml ? "nvidia-smi" : "cuMemGetInfo"};
  const auto pid = nvml ? own_pid_in(*nvml) : std::nullopt;
  const auto own = pid ? std::optional(nvml->processes.extract(*pid).mapped()) : std::nullopt;

  const std::optional<Bytes> at_first = first_size(context, gpu.used, own);
  const bool context_is_known = at_first || (is_stray && own);
  if (is_stray && context_is_known) {
    gpu.add("stray context", own ? *own : *at_first, own ? kMeasured : kEstimated,
            "never used" +
                (context.opened_at ? ", and opened at " + context.opened_at->label : "") +
                "; CUDA_VISIBLE_DEVICES prevents it");
  } else {
    add_allocations(gpu, shares, context);
    add_context(gpu, context);
    const Bytes first_stack =
        context.first_limits.value_or(context.limits).stack * resident_threads(device);
    gpu.add("rest of the context", excess(at_first.value_or(0), first_stack),
            context.at_first_is_exact ? kMeasured : kEstimated, "what it took when it was made");
    if (is_stray) gpu.title += ", a stray context";
  }

  if (own) {
    gpu.add("other processes", excess(gpu.used, *own), kMeasured, list_processes(nvml->processes));
  } else if (context.of_others_at_first) {
    gpu.add("other processes", std::min(*context.of_others_at_first, gpu.used), kEstimated,
            "as when this process came: nvidia-smi cannot tell them apart here");
  }
  gpu.add_remainder(std::string(context_is_known ? "" : "the rest of the context, ") +
                    (own || context.of_others_at_first ? "" : "other processes, ") +
                    "streams, graphs, page tables and rounding");
  return gpu;
}

}  // namespace

std::vector<Breakdown> gpu_breakdowns() {
  int count = 0;
  if (driver().cuDeviceGetCount(&count) != CUDA_SUCCESS) return {};
  const OwnCalls own;
  std::vector<GpuInUse> gpus;
  for (CUdevice device = 0; device < count; ++device) {
    if (auto context = context_state(device)) gpus.push_back({device, *context, shares_of(device)});
  }
  const bool some_work = !std::ranges::all_of(gpus, &GpuInUse::is_idle);
  std::vector<Breakdown> all;
  for (const GpuInUse& each : gpus) all.push_back(break_down(each, some_work && each.is_idle()));
  return all;
}

}  // namespace oversub::attribution
