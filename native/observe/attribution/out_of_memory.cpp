#include "observe/attribution/out_of_memory.h"

#include "base/notice.h"
#include "gpu/failure.h"
#include "gpu/overflow_guard.h"
#include "observe/attribution/contexts.h"
#include "observe/attribution/holders.h"
#include "observe/attribution/origin.h"
#include "observe/attribution/registry.h"
#include "observe/trace/trace.h"

namespace oversub::attribution {
namespace {

// A program may be probing for the largest size.
constexpr Duration kBetweenAlerts = 10s;

constinit thread_local bool t_has_failed = false;

std::string explain_full_gpu(Bytes size) {
  const OwnCalls own;
  CUdevice device = 0;
  std::size_t free = 0, total = 0;
  driver().cuCtxGetDevice(&device);
  std::string text = "cannot allocate " + format_bytes(size) + ": ";
  if (driver().cuMemGetInfo(&free, &total) != CUDA_SUCCESS) return text + "the GPU is full.";

  const std::string others = describe_other_processes(device);
  text += "GPU " + std::to_string(device) + " has " + format_bytes(free) + " free of " +
          format_bytes(total) + (others.empty() ? "" : ", and " + others) + ". ";
  if (size + kFreeMemoryJitter <= free) {
    text +=
        "That would be enough, so the driver lacks addresses (see `ulimit -v`), or a "
        "stream-ordered pool is at its limit.";
  } else {
    text += "Up to " + format_at_most(round_down(excess(free, kFreeMemoryJitter), kGranule)) +
            " would fit. ";
    text += hook::is_observing_only()
                ? "Run without --observe, so that what does not fit is paged"
                : "This allocation cannot be paged: leave room for it with a lower --device-budget";
    text += others.empty() || size > total ? "." : ", or end the other processes.";
  }
  return text + describe_gpu_holders(device);
}

std::string explain_failure_to_pin(Bytes size) {
  return "cannot pin " + format_bytes(size) + " of host memory: the driver found no RAM for it. " +
         "Pin less at a time, or end other programs that hold RAM." +
         describe_host_holders().c_str();
}

void alert_now_and_then(const std::string& text) {
  static std::atomic<Instant> next{};
  trace_out_of_memory(text);
  if (Clock::now() < next.load()) return;
  next = Clock::now() + kBetweenAlerts;
  alert(text);
}

}  // namespace

void explain_failure(const hook::ObservedCall& call, Bytes size, Scarce scarce) {
  if (overflow_guard().refused && !call.is_drivers_result) return;  // An adapter will try again.
  const std::string reason = !call.is_drivers_result  ? failure::take_refusal()
                             : scarce == Scarce::kGpu ? explain_full_gpu(size)
                                                      : explain_failure_to_pin(size);
  if (reason.empty()) return;
  failure::refuse(reason);
  t_has_failed = true;
  // A pool empties its cache and tries again, and its adapter adds the reason if that fails too.
  // So does CuPy's pinned pool.
  const Origin origin = find_origin();
  const bool has_adapter = InCupyPool::active() || origin.is_torch_allocator ||
                           (scarce == Scarce::kPinned && origin.library == kCupyName);
  if (!has_adapter || !has_python()) alert_now_and_then(reason);
}

void forget_failure() {
  if (std::exchange(t_has_failed, false)) failure::take_refusal();
}

std::string describe_other_processes(CUdevice device) {
  std::optional<NvmlReading> reading = read_nvml(device);
  const auto pid = reading ? own_pid_in(*reading) : std::nullopt;
  if (!pid) return "";
  const Bytes held = excess(reading->used, reading->processes.extract(*pid).mapped());
  if (held < reading->total / 64) return "";
  const auto largest = std::ranges::max_element(reading->processes, {},
                                                [](const auto& each) { return each.second; });
  return "other processes hold " + format_bytes(held) +
         (largest == reading->processes.end() ? ""
                                              : " (process " + std::to_string(largest->first) +
                                                    " has " + format_bytes(largest->second) + ")");
}

void trace_out_of_memory(const std::string& explanation) {
  if (!trace::on() || explanation.empty()) return;
  const Exemption exemption;
  trace::message(trace::Level::kOutOfMemory, explanation, find_origin().site->traced());
}

void ran_out_of_memory(std::string_view explanation) noexcept {
  if (!trace::on()) return;
  const Exemption exemption;
  trace::Site line = 0;
  try {
    // Our own threads have no line, and must not wait for a lock that a paused thread holds.
    if (const Site* site = this_thread_is_in_background() ? nullptr : python_site()) {
      line = site->traced();
    }
  } catch (const std::bad_alloc&) {
    // The error matters more than its line.
  }
  trace::message(trace::Level::kOutOfMemory, explanation, line);
}

}  // namespace oversub::attribution
