#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "base/exemption.h"
#include "entry/frameworks/torch_pool.h"
#include "entry/frameworks/torch_profiler.h"
#include "entry/python/bindings.h"
#include "entry/runtime/injection.h"
#include "entry/runtime/pools.h"
#include "entry/runtime/runtime.h"
#include "gpu/managed/charges.h"
#include "gpu/overflow_guard.h"
#include "intercept/call.h"
#include "intercept/operands/pointer_tables.h"
#include "observe/attribution/out_of_memory.h"

namespace oversub::python {
namespace {

using namespace nb::literals;
using WithoutGil = nb::call_guard<nb::gil_scoped_release>;
using Ranges = std::vector<std::pair<CUdeviceptr, Bytes>>;

std::vector<Extent> extents_from(const Ranges& ranges) {
  std::vector<Extent> extents;
  for (const auto& [address, size] : ranges) extents.push_back({address, size});
  return extents;
}

// `otherwise` until the program's first allocation.
template <class Result, class Use>
Result with_pager(Result otherwise, Use use, CUdeviceptr address) {
  const Exemption exemption;
  const KeepAlive alive;
  Pager* pager = pagers().at(address);
  return pager ? use(*pager) : otherwise;
}

// What each pager measures, folded by `combine`. 0 if there is no pager.
template <class Measure, class Combine>
Bytes over_pagers(Measure measure, Combine combine) {
  const Exemption exemption;
  std::optional<Bytes> result;
  const KeepAlive alive;
  pagers().for_each([&](Pager& pager) {
    const Bytes measured = std::invoke(measure, pager);
    result = result ? combine(*result, measured) : measured;
  });
  return result.value_or(0);
}

Extent allocation_at(CUdeviceptr address) {
  const auto ask = [&](Pager& pager) { return pager.requested_extent(address).value_or(Extent{}); };
  return with_pager<Extent>({}, ask, address);
}

Bytes footprint(const Ranges& ranges, std::optional<Tier> only) {
  const std::vector<Extent> extents = extents_from(ranges);
  return over_pagers([&](Pager& pager) { return pager.footprint(extents, only); }, std::plus());
}

// 0 while the GPU's data fits.
Bytes exceeded_device_limit(Pager& pager) {
  const PagerStats stats = pager.stats();
  return stats.allocated > stats.device_limit ? stats.device_limit : 0;
}

std::string audit() {
  std::string broken;
  GpuRegistry::instance().for_each_pager([&](Pager& pager) { broken += pager.audit(); });
  return broken;
}

template <void (Pager::*Hint)(Extent), void (ManagedMemory::*ManagedHint)(Extent)>
void hint(CUdeviceptr address, Bytes size) {
  const KeepAlive alive;
  if (ManagedMemory* memory = GpuRegistry::instance().managed()) {
    const Exemption exemption;
    const OwnCalls own;
    (memory->*ManagedHint)({address, size});
  }
  if (Pager* pager = pagers().at(address)) {
    const Exemption exemption;
    const OwnCalls own;
    (pager->*Hint)({address, size});
  }
}

// Lives as long as a pool's block is handed out.
class BlockInUse {
 public:
  BlockInUse(CUdeviceptr address, Bytes size)
      : block_{address, size}, ticket_(runtime::block_reused(block_)) {}
  BlockInUse(const BlockInUse&) = delete;
  ~BlockInUse() { runtime::block_freed(block_, ticket_); }

 private:
  Extent block_;
  std::uint64_t ticket_;
};

void bind_reports(nb::module_& gpu) {
  nb::class_<Traffic>(gpu, "Traffic")
      .def_ro("to_device", &Traffic::to_device)
      .def_ro("to_host", &Traffic::to_host)
      .def_ro("to_spill", &Traffic::to_spill)
      .def_ro("from_spill", &Traffic::from_spill);
  nb::class_<PagerStats>(gpu, "Stats")
      .def_ro("device_used", &PagerStats::device_used)
      .def_ro("device_peak", &PagerStats::device_peak)
      .def_ro("device_limit", &PagerStats::device_limit)
      .def_ro("allocated", &PagerStats::allocated)
      .def_ro("moved", &PagerStats::moved)
      .def_ro("spilled", &PagerStats::spilled)
      .def_ro("stalled_seconds", &PagerStats::stalled_seconds);
  gpu.def("stats", [] { return GpuRegistry::instance().stats(); }, WithoutGil());
  gpu.def("audit", &audit, WithoutGil());
  gpu.def("take_refusal", [] {
    const std::string reason = failure::take_refusal();
    attribution::trace_out_of_memory(reason);
    return nb::steal(PyUnicode_DecodeFSDefault(reason.c_str()));  // It may hold a path.
  });
}

void bind_adapters(nb::module_& gpu) {
  gpu.def("watch_torch_pool", &watch_torch_pool);
  gpu.def("share_cupti_with_torch", &share_cupti_with_torch);
  gpu.def("needs_adapters", &runtime::needs_adapters, WithoutGil());
  gpu.def("allocate_unhooked", &runtime::allocate_unhooked, WithoutGil());
  gpu.def("free_unhooked", &runtime::free_unhooked, WithoutGil());
  nb::class_<BlockInUse>(gpu, "BlockInUse").def(nb::init<CUdeviceptr, Bytes>());
  gpu.def("forget_pointers", [](CUdeviceptr address, Bytes size) {
    const Exemption exemption;
    PointerTables::instance().hand_out({address, size});
  });
  gpu.def("allocation_size", [](CUdeviceptr address) {
    const KeepAlive alive;
    if (ManagedMemory* memory = GpuRegistry::instance().managed()) {
      const Exemption exemption;
      if (const auto whole = memory->allocation_at(address)) return whole->size;
    }
    return allocation_at(address).size;
  });
}

// For operations on arrays that do not fit in memory whole.
void bind_operands(nb::module_& gpu) {
  gpu.def("allow_oversized", [](bool allow) { GpuRegistry::instance().allow_oversized(allow); });
  // An operation may run on any of the GPUs, whichever is current.
  gpu.def("operand_capacity",
          [] { return over_pagers(&Pager::operand_capacity, std::ranges::min); });
  gpu.def("maps_host", [] {
    const auto cannot = [](Pager& pager) { return Bytes{!pager.gpu().maps_host()}; };
    return over_pagers(cannot, std::plus()) == 0;
  });
  gpu.def("device_limit", [] { return over_pagers(&Pager::device_limit, std::ranges::min); });
  gpu.def(
      "exceeded_device_limit", [] { return over_pagers(exceeded_device_limit, std::ranges::max); },
      WithoutGil());
  gpu.def("take_largest_allocation",
          [] { return over_pagers(&Pager::take_largest_allocation, std::ranges::max); });
  gpu.def("allocation_of", [](CUdeviceptr address) {
    const Extent extent = allocation_at(address);
    return std::pair(extent.address, extent.size);
  });
  gpu.def("exceeds_memory", [] { return overflow() == Overflow::kMemory; });
  gpu.def("only_cache_exceeds_memory", &only_cache_exceeds_memory);
  gpu.def("may_exceed_device", [] { return overflow() != Overflow::kNone; });
  gpu.def("footprint", [](const Ranges& ranges) { return footprint(ranges, std::nullopt); });
  gpu.def("spilled", [](const Ranges& ranges) { return footprint(ranges, Tier::kSpill); });
  gpu.def(
      "declare",
      [](const Ranges& ranges, bool guarded) {
        Call& call = Call::current();
        const auto ticket = Blocks::tickets.load();
        call.operands.declare(extents_from(ranges), guarded ? std::optional(ticket) : std::nullopt);
        call.guarded = guarded;
        return std::exchange(call.refused_bytes, 0);
      },
      "ranges"_a, "guarded"_a = false);
  gpu.def("leave_in_place", [](CUdeviceptr address, Bytes size) {
    Call::current().operands.leave_in_place({address, size});
  });
}

}  // namespace

void bind_gpu(nb::module_ gpu) {
  nb::register_exception_translator([](const std::exception_ptr& thrown, void*) {
    try {
      std::rethrow_exception(thrown);
    } catch (const PagingError& error) {
      const bool no_room = error.status == CUDA_ERROR_OUT_OF_MEMORY;
      PyErr_Format(no_room ? PyExc_MemoryError : PyExc_RuntimeError, "oversub: %s", error.what());
    }
  });
  gpu.def("driver_version", &runtime::driver_version);
  gpu.def("start", [](const nb::bytes& query) {
    const std::string_view settings = query.c_str();
    const nb::gil_scoped_release released;
    runtime::start_with(settings);
  });
  gpu.def("trust_host_limit", [] { managed::Charges::instance().trust_limit(); });
  bind_reports(gpu);
  bind_adapters(gpu);
  bind_small_arrays(gpu);
  bind_operands(gpu);
  gpu.def("keep", &hint<&Pager::keep, &ManagedMemory::keep>, WithoutGil());
  gpu.def("unkeep", &hint<&Pager::unkeep, &ManagedMemory::unkeep>, WithoutGil());
  gpu.def("prefetch", &hint<&Pager::prefetch, &ManagedMemory::prefetch>, WithoutGil());
  gpu.def("evict", &hint<&Pager::evict, &ManagedMemory::evict>, WithoutGil());
}

}  // namespace oversub::python
