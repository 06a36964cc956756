#include "observe/attribution/breakdown.h"

#include "base/exemption.h"
#include "base/message.h"

namespace oversub::insight {

void Breakdown::add(std::string name, Bytes size, Part::Basis basis, std::string detail) {
  if (size == 0) return;
  parts.push_back({std::move(name), static_cast<std::int64_t>(size), basis, std::move(detail)});
}

void Breakdown::add_remainder(std::string detail) {
  std::int64_t rest = used;
  for (const Part& part : parts) rest -= part.size;
  parts.push_back({"remainder", rest, Part::Basis::kRemainder,
                   rest < 0 ? "the estimates are too high by this much" : std::move(detail)});
}

std::vector<Breakdown> breakdowns() {
  const Exemption exemption;
  std::vector<Breakdown> all = gpu_breakdowns();
  all.push_back(host_breakdown());
  return all;
}

std::string as_text(const Breakdown& breakdown) {
  std::string text = breakdown.title + ": " + format_bytes(breakdown.used) + " of " +
                     format_bytes(breakdown.total) + ", by " + breakdown.source;
  for (const Part& part : breakdown.parts) {
    const std::string size = (part.size < 0 ? "-" : "") + format_bytes(std::abs(part.size));
    const char* basis = part.basis == Part::Basis::kMeasured    ? "measured"
                        : part.basis == Part::Basis::kEstimated ? "estimated"
                                                                : "";
    text += Message("\n%12s  %-24s %-10s %s", size.c_str(), part.name.c_str(), basis,
                    part.detail.c_str());
    text.erase(text.find_last_not_of(' ') + 1);
  }
  return text;
}

}  // namespace oversub::insight
