#include "observe/attribution/attribution.h"

#include "observe/attribution/breakdown.h"
#include "observe/attribution/contexts.h"
#include "observe/attribution/guarded.h"
#include "observe/attribution/host_registry.h"
#include "observe/attribution/observers.h"
#include "observe/trace/trace.h"

namespace oversub::attribution {
namespace {

constexpr std::size_t kHoldersInAReport = 5;

struct PeakReport : EmptyAfterFork {
  std::string text;
};

std::string report_now() {
  const Exemption exemption;
  std::string text;
  for (const Breakdown& gpu : gpu_breakdowns()) text += "\n" + as_text(gpu);
  if (text.empty()) return "";
  const std::vector<Holder> holders = largest_holders(kHoldersInAReport, -1);
  return "memory near the peak" + text + (holders.empty() ? "" : "\nThe largest holders:") +
         as_lines(holders);
}

void keep_peak_report() {
  if (std::string text = report_now(); !text.empty()) Guarded<PeakReport>()->text = std::move(text);
}

void trace_breakdowns() {
  using Basis = trace::Part::Basis;
  for (const Breakdown& each : breakdowns()) {
    std::vector<trace::Part> parts{{each.title, each.used, Basis::kTotal, each.source}};
    for (const Part& part : each.parts) {
      const Basis basis = part.basis == Part::Basis::kMeasured    ? Basis::kMeasured
                          : part.basis == Part::Basis::kEstimated ? Basis::kEstimated
                                                                  : Basis::kRemainder;
      parts.push_back({part.name, static_cast<Bytes>(part.size), basis, part.detail});
    }
    trace::breakdown(each.device, parts);
  }
}

}  // namespace

void start() {
  static std::once_flag once;
  std::call_once(once, [] {
    // malloc uses these two, and the fork handlers of libraries that load later may call malloc.
    prepare_sites();
    prepare_host_registry();
    watch_allocations();
    watch_contexts();
    watch_code_loads();
    before_leaving_peak(keep_peak_report);
    trace::on_snapshot(trace_breakdowns);
  });
}

std::string closing_report() {
  note_possible_peak();
  const std::string kept = Guarded<PeakReport>()->text;
  return kept.empty() ? report_now() : kept;
}

}  // namespace oversub::attribution
