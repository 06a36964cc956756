#include "observe/status/reporter.h"

#include <sys/resource.h>
#include <unistd.h>

#include <cstdio>
#include <fstream>

#include "base/exemption.h"
#include "budget/ledger.h"
#include "budget/members.h"
#include "gpu/failure.h"
#include "gpu/registry.h"
#include "host/arrays/stalls.h"
#include "intercept/hook.h"

namespace oversub::status {
namespace {

constexpr std::size_t kLongestCommand = 512;
constexpr Bytes kBlockOfRusage = 512;
// Of a core. Heartbeats and timers stay below it.
constexpr double kBusyShare = 0.03;
constexpr double kStalledShare = 0.9;

// Numbers are whole, because the program may have chosen a locale with a decimal comma.
class JsonObject {
 public:
  JsonObject& add(const char* key, std::uint64_t value) { return raw(key, std::to_string(value)); }
  // In microseconds. For an instant, of CLOCK_MONOTONIC, and 0 is never.
  JsonObject& add(const char* key, Instant time) { return span(key, seconds(time - Instant{})); }
  JsonObject& span(const char* key, double span) { return add(key, std::uint64_t(span * 1e6)); }

  // Each byte becomes the code point of that number, since none need be UTF-8.
  JsonObject& text(const char* key, std::string_view bytes) {
    std::string quoted = "\"";
    for (const unsigned char byte : bytes) {
      char escaped[8] = {static_cast<char>(byte)};
      if (byte < ' ' || byte > '~' || byte == '"' || byte == '\\') {
        std::snprintf(escaped, sizeof escaped, "\\u%04x", byte);
      }
      quoted += escaped;
    }
    return raw(key, quoted + '"');
  }

  JsonObject& raw(const char* key, const std::string& json) {
    text_.append(text_.empty() ? "\"" : ",\"").append(key).append("\":").append(json);
    return *this;
  }

  std::string str() const { return '{' + text_ + '}'; }

 private:
  std::string text_;
};

std::string account_json(const Account& account) {
  return JsonObject().add("used", account.used()).add("limit", account.limit()).str();
}

std::string budget_json(const Ledger& ledger) {
  return JsonObject()
      .text("path", budget_path())
      .raw("host", account_json(ledger.host))
      .raw("spill", account_json(ledger.spill))
      .str();
}

std::string gpu_json(const std::string& device, const PagerStats& stats) {
  return JsonObject()
      .raw("device", device)
      .add("used", stats.device_used)
      .add("limit", stats.device_limit)
      .str();
}

std::string read_command() {
  std::string words(kLongestCommand, '\0');
  std::ifstream file("/proc/self/cmdline");
  words.resize(file.read(words.data(), words.size()).gcount());
  return words;
}

double seconds_of(timeval time) { return time.tv_sec + time.tv_usec / 1e6; }

Bytes total_of(const Traffic& moved) {
  return moved.to_device + moved.to_host + moved.to_spill + moved.from_spill;
}

}  // namespace

// The registry is made here, since a fork in the middle of that would leave the child waiting.
Reporter::Reporter() : command_(read_command()) { GpuRegistry::instance(); }

void Reporter::sample_host() {
  const Instant before = std::exchange(host_at_, Clock::now());
  rusage usage{};
  getrusage(RUSAGE_SELF, &usage);
  cpu_seconds_ = seconds_of(usage.ru_utime) + seconds_of(usage.ru_stime);
  // Near a limit our threads poll, which must not pass for the program's work.
  const double programs = cpu_seconds_ - seconds(time_in_own_threads());
  const double worked = programs - std::exchange(programs_cpu_seconds_, programs);
  if (worked > kBusyShare * seconds(host_at_ - before)) busy_at_ = host_at_;
  disk_read_ = usage.ru_inblock * kBlockOfRusage;
  disk_written_ = usage.ru_oublock * kBlockOfRusage;
  paused_seconds_ = host::seconds_stalled();
  sample_calls();
}

void Reporter::sample_calls() {
  longest_call_since_ = {};
  for (std::size_t id = 0; id < seen_calls_.size(); ++id) {
    SeenCall& seen = seen_calls_[id];
    const std::uint32_t left = hook::g_call_activity[id].left;
    const bool inside = hook::g_call_activity[id].entered != left;
    const std::uint32_t finished = left - std::exchange(seen.left, left);
    calls_ += finished;
    if (inside || finished > 0) called_at_ = host_at_;
    if (!inside || finished > 0) seen.inside_since = {};
    if (!inside) continue;
    if (seen.inside_since == Instant{}) seen.inside_since = host_at_;
    if (longest_call_since_ == Instant{} || seen.inside_since < longest_call_since_) {
      longest_call_since_ = seen.inside_since;
      longest_call_ = hook::g_call_activity[id].name;
    }
  }
}

void Reporter::sample_gpus() {
  GpuRegistry& gpus = GpuRegistry::instance();
  const PagerStats earlier = std::exchange(total_, gpus.stats());
  const Instant before = std::exchange(gpus_at_, Clock::now());
  gpus_.clear();
  if (gpus.managed()) {
    gpus_ = gpu_json("null", total_);
  } else {
    gpus.for_each_pager([&](Pager& pager) {
      if (!gpus_.empty()) gpus_ += ',';
      gpus_ += gpu_json(std::to_string(pager.gpu().device()), pager.stats());
    });
  }
  has_failed_ = failure::poisoned() != CUDA_SUCCESS;
  const bool moved = total_of(total_.moved) != total_of(earlier.moved);
  const bool stalled =
      total_.stalled_seconds - earlier.stalled_seconds > kStalledShare * seconds(gpus_at_ - before);
  if (moved) moved_at_ = gpus_at_;
  if (moved || !stalled) {
    stalled_since_ = {};
  } else if (stalled_since_ == Instant{}) {
    stalled_since_ = before;
  }
}

std::string Reporter::report(bool asking_pager) const {
  const Ledger& ledger = Ledger::instance();
  return JsonObject()
      .add("pid", getpid())
      .text("command", command_)
      .add("started_at", started_)
      .add("at", host_at_)
      .add("asking_pager", asking_pager)
      .add("observing", hook::is_observing_only())
      .add("failed", has_failed_)
      .raw("budget", budget_json(ledger))
      .raw("gpus", '[' + gpus_ + ']')
      .add("host", ledger.host.own())
      .add("spill", ledger.spill.own())
      .add("to_device", total_.moved.to_device)
      .add("to_host", total_.moved.to_host)
      .add("to_spill", total_.moved.to_spill)
      .add("from_spill", total_.moved.from_spill)
      .add("disk_read", disk_read_)
      .add("disk_written", disk_written_)
      .add("calls", calls_)
      .span("cpu", cpu_seconds_)
      .span("stalled", total_.stalled_seconds)
      .span("paused", paused_seconds_)
      .add("busy_at", busy_at_)
      .add("moved_at", moved_at_)
      .add("called_at", called_at_)
      .add("stalled_since", stalled_since_)
      .add("in_call_since", longest_call_since_)
      .text("call", longest_call_ ? longest_call_ : "")
      .str();
}

}  // namespace oversub::status
