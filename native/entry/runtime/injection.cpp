// The driver loads this library and calls it from cuInit, in every process that has inherited
// CUDA_INJECTION64_PATH. Where no Python has started oversub, it starts here.
#include "entry/runtime/injection.h"

#include <strings.h>

#include <algorithm>
#include <cerrno>
#include <charconv>
#include <cstdlib>
#include <map>
#include <stdexcept>

#include "base/exemption.h"
#include "base/notice.h"
#include "driver/capabilities.h"
#include "entry/runtime/launch_group.h"
#include "entry/runtime/runtime.h"
#include "gpu/registry.h"
#include "host/watchdog/watchdog.h"
#include "observe/attribution/attribution.h"
#include "observe/status/status.h"
#include "observe/trace/trace.h"

namespace oversub::runtime {
namespace {

// From oversub/runtime/gpu_setup.py, as a URL's query. What is off or automatic is left out.
class Settings {
 public:
  static constexpr const char* kVariable = "_OVERSUB_NATIVE";

  explicit Settings(std::string_view query) {
    while (!query.empty()) {
      const std::string_view pair = query.substr(0, query.find('&'));
      query.remove_prefix(std::min(pair.size() + 1, query.size()));
      const auto equals = pair.find('=');
      if (equals == pair.npos) throw damaged();
      values_.emplace(pair.substr(0, equals), unescaped(pair.substr(equals + 1)));
    }
    if (text("version") != "1") throw damaged();
  }

  const std::map<std::string, std::string>& all() const { return values_; }
  bool has(const std::string& name) const { return values_.contains(name); }
  std::string text(const std::string& name) const { return has(name) ? values_.at(name) : ""; }

  // Not strtod, which follows the program's locale.
  template <class Number>
  Number number(const std::string& name) const {
    const std::string digits = text(name);
    Number value{};
    const auto [end, error] = std::from_chars(digits.data(), digits.data() + digits.size(), value);
    if (error != std::errc{} || *end) throw damaged();
    return value;
  }

  std::optional<Amount> amount(const std::string& name) const {
    if (!has(name)) return std::nullopt;
    return Amount{number<Bytes>(name), number<double>(name + "_share")};
  }

 private:
  static std::runtime_error damaged() {
    return std::runtime_error(std::string(kVariable) +
                              " is damaged, or from another version of oversub");
  }

  static std::string unescaped(std::string_view escaped) {
    std::string plain;
    for (std::size_t at = 0; at < escaped.size(); ++at) {
      if (escaped[at] != '%') {
        plain += escaped[at];
      } else {
        plain += escaped.substr(at, 3) == "%26" ? '&' : '%';
        at += 2;
      }
    }
    return plain;
  }

  std::map<std::string, std::string> values_;
};

bool variable_is_one_of(const char* name, std::initializer_list<const char*> words) {
  const char* value = std::getenv(name);
  return value &&
         std::ranges::any_of(words, [&](const char* word) { return !strcasecmp(value, word); });
}

PagerOptions pager_options(const Settings& settings) {
  const std::chrono::duration<double> timeout(settings.number<double>("stall_timeout"));
  PagerOptions options;
  options.device_budget = settings.amount("device_budget");
  options.device_headroom = settings.amount("device_headroom");
  options.spill_dir = settings.text("spill_dir");
  if (settings.has("chunk_size")) options.chunk_size = settings.number<Bytes>("chunk_size");
  options.moves = settings.text("placement") == "adaptive";
  options.prefetch = settings.has("prefetch");
  options.torture = settings.has("torture");
  options.stall_timeout = std::chrono::duration_cast<Duration>(timeout);
  options.mem_get_info = mem_get_info_named(settings.text("mem_get_info"));
  options.ipc = ipc_named(settings.text("ipc"));
  return options;
}

void start_paging(const Settings& settings, const PagerOptions& options, Moment moment) {
  hide_capabilities(settings.text("hide"));
  if (settings.has("managed")) {
    GpuRegistry::instance().use_managed(
        {settings.has("overflows"), settings.text("memory") == "managed"});
  }
  start(options, settings.text("cupti"), moment);
}

void start_paging_as_inherited(const Settings& settings) {
  const PagerOptions options = pager_options(settings);
  if (settings.has("managed") && variable_is_one_of("OVERSUB_MEMORY", {"paged"})) {
    throw std::runtime_error("OVERSUB_MEMORY=paged rules out its parent's managed memory");
  }
  if (!host::follow_inherited_budget()) return;
  start_paging(settings, options, Moment::kInsideCuInit);
  std::atexit(launch_group::report);
}

void start_observing(const Settings& settings) {
  observe(settings.text("cupti"), Moment::kInsideCuInit);
  std::atexit([] {
    if (const std::string report = attribution::closing_report(); !report.empty()) notice(report);
  });
}

void start_trace(const Settings& settings) {
  try {
    trace::start(settings.text("trace"), settings.number<Bytes>("trace_limit"));
    for (const auto& [name, value] : settings.all()) {
      if (name.starts_with("setting.")) trace::describe(name, value);
    }
  } catch (const std::runtime_error& error) {
    alert(std::string("this process is not traced: ") + error.what());
  }
}

void start_as_inherited() {
  const char* query = std::getenv(Settings::kVariable);
  if (!query || variable_is_one_of("OVERSUB_INHERIT", {"0", "false", "no", "off"})) return;
  const Settings settings(query);
  set_quiet(settings.has("quiet"));
  launch_group::join();
  if (settings.has("trace")) start_trace(settings);
  settings.has("observe") ? start_observing(settings) : start_paging_as_inherited(settings);
  if (has_started() && settings.has("status_folder")) status::start(settings.text("status_folder"));
}

}  // namespace

void start_with(std::string_view query) {
  const Exemption exemption;
  const Settings settings(query);
  if (settings.has("observe")) return observe(settings.text("cupti"));
  start_paging(settings, pager_options(settings), Moment::kAny);
}

}  // namespace oversub::runtime

extern "C" int InitializeInjection() {
  using namespace oversub;
  const Exemption exemption;
  try {
    if (!runtime::has_started()) runtime::start_as_inherited();
    if (!runtime::has_started()) return 1;
    host::watch_this_fork();
    runtime::attach_as_cuda_starts();
  } catch (const std::exception& error) {
    alert(std::string(program_invocation_short_name) + " runs without oversub: " + error.what());
  }
  return 1;
}
