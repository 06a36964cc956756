#include "observe/attribution/sites.h"

#include <algorithm>
#include <array>
#include <map>
#include <unordered_map>

#include "observe/attribution/guarded.h"
#include "observe/trace/trace.h"

namespace oversub::attribution {
namespace {

constexpr std::size_t kLinesKept = 6;
// Generated code can have any number of stacks.
constexpr std::size_t kMostSites = 1 << 16;
constexpr std::size_t kMostFingerprints = 1 << 13;

// The innermost line of the first kind that a stack has is the one that is shown.
enum class Author { kUser, kLibrary, kPlumbing };

struct Attribution {
  const Site* site = nullptr;
  Author author = Author::kPlumbing;
};

struct SiteTable {
  std::map<std::string, Site> by_text;
  std::unordered_map<std::uint64_t, Attribution> by_fingerprint;
  std::vector<const Site*> lent;
};

struct Interpreter {
  PythonStack reader;
  std::vector<std::string> plumbing;
};
constinit std::atomic<const Interpreter*> g_python{nullptr};

// To the user's own lines, with no lock. A pair that two threads have mixed fails its check.
struct SiteShortcut {
  const Site* find(std::uint64_t fingerprint) const {
    const Site* found = site.load(std::memory_order_acquire);
    return check.load(std::memory_order_relaxed) == check_of(fingerprint, found) ? found : nullptr;
  }
  void set(std::uint64_t fingerprint, const Site* to) {
    check.store(check_of(fingerprint, to), std::memory_order_relaxed);
    site.store(to, std::memory_order_release);
  }
  static std::uint64_t check_of(std::uint64_t fingerprint, const Site* of) {
    return fingerprint ^ reinterpret_cast<std::uintptr_t>(of);
  }

  std::atomic<std::uint64_t> check;
  std::atomic<const Site*> site;
};
constinit std::array<SiteShortcut, 4096> g_site_shortcuts{};

Author author_of(std::string_view file, const Interpreter& python) {
  const auto is_under = [&](std::string_view folder) { return file.starts_with(folder); };
  for (const std::string_view packages : {"/site-packages/", "/dist-packages/"}) {
    if (const std::size_t at = file.rfind(packages); at != file.npos) {
      file.remove_prefix(at + packages.size());
      static constexpr std::string_view kFrameworks[] = {"torch/", "cupy", "numpy/", "oversub/"};
      return std::ranges::any_of(kFrameworks, is_under) ? Author::kPlumbing : Author::kLibrary;
    }
  }
  const bool generated = is_under("<frozen ") || is_under("<eval_with_key>") ||
                         file.find("/torchinductor_") != file.npos;
  return generated || std::ranges::any_of(python.plumbing, is_under) ? Author::kPlumbing
                                                                     : Author::kUser;
}

Attribution attribute(std::vector<SourceLine> stack, const Interpreter& python) {
  Author best = Author::kPlumbing;
  for (const SourceLine& each : stack) best = std::min(best, author_of(each.file, python));
  for (std::size_t index = 1; index < stack.size(); ++index) {
    if (stack[index - 1].function == "_find_and_load") stack[index].function = "<import>";
  }
  std::erase_if(stack, [&](const SourceLine& each) { return author_of(each.file, python) > best; });
  return {site_of(std::move(stack)), best};
}

Attribution attribute_this_thread(const Interpreter& python, std::uint64_t fingerprint) {
  if (fingerprint == 0) return {};
  if (const Guarded<SiteTable> sites; true) {
    const auto known = sites->by_fingerprint.find(fingerprint);
    if (known != sites->by_fingerprint.end()) return known->second;
  }
  const Attribution found = attribute(python.reader.read(), python);
  const Guarded<SiteTable> sites;
  if (sites->by_fingerprint.size() >= kMostFingerprints) sites->by_fingerprint.clear();
  return sites->by_fingerprint[fingerprint] = found;
}

std::string label_of(const SourceLine& where) {
  const std::string file = printable(where.file.substr(where.file.rfind('/') + 1));
  const std::string function = printable(where.function);
  if (where.line == 0) return function + " in " + file;
  return file + ":" + std::to_string(where.line) +
         (function == "<module>" ? "" : " in " + function);
}

}  // namespace

std::string printable(std::string_view text, std::size_t longest) {
  std::string shown;
  for (std::size_t index = 0; index < text.size(); ++index) {
    const auto byte = static_cast<unsigned char>(text[index]);
    if (index >= longest && (byte & 0xc0) != 0x80) return shown + "...";
    const bool is_wide_control = byte == 0xc2 && index + 1 < text.size() &&
                                 static_cast<unsigned char>(text[index + 1]) < 0xa0;
    index += is_wide_control;
    shown += byte < 0x20 || byte == 0x7f || is_wide_control ? '?' : static_cast<char>(byte);
  }
  return shown;
}

std::uint32_t Site::traced() const {
  trace::Site number = trace_number.load(std::memory_order_relaxed);
  if (number != 0) return number;
  for (auto each = stack.rbegin(); each != stack.rend(); ++each) {
    number = trace::site(each->file, each->line, each->function, number);
  }
  return trace_number = number;
}

void prepare_sites() { const Guarded<SiteTable> made; }

const Site* unknown_site() {
  static const Site* site = new Site{.label = "an unknown line"};
  return site;
}

const Site* site_of(std::vector<SourceLine> stack) {
  if (stack.empty()) return unknown_site();
  if (stack.size() > kLinesKept) stack.resize(kLinesKept);
  const Site* line = stack.size() > 1 ? site_of({stack.front()}) : nullptr;
  std::string text;
  for (const SourceLine& each : stack) {
    text += each.file + '\0' + each.function + '\0' + std::to_string(each.line) + '\0';
  }
  const Guarded<SiteTable> sites;
  if (sites->by_text.size() >= kMostSites && !sites->by_text.contains(text)) {
    return line ? line : unknown_site();
  }
  const auto [entry, is_new] = sites->by_text.try_emplace(std::move(text));
  Site& site = entry->second;
  if (is_new) {
    site.label = label_of(stack.front());
    site.stack.assign(stack.begin(), stack.end());
    if (line) site.line = line;
  }
  return &site;
}

void read_python_stacks_with(PythonStack reader, std::vector<std::string> plumbing) {
  g_python = new Interpreter{reader, std::move(plumbing)};
}

bool has_python() { return g_python != nullptr; }

const Site* python_site_of(std::vector<SourceLine> stack) {
  const Interpreter* python = g_python.load(std::memory_order_acquire);
  return python ? attribute(std::move(stack), *python).site : nullptr;
}

const Site* python_site() {
  const Interpreter* python = g_python.load(std::memory_order_acquire);
  if (!python) return nullptr;
  const std::uint64_t fingerprint = python->reader.fingerprint();
  SiteShortcut& shortcut = g_site_shortcuts[hash_to_12_bits(fingerprint)];
  if (const Site* site = shortcut.find(fingerprint)) return site;
  const Attribution own = attribute_this_thread(*python, fingerprint);
  if (own.author == Author::kUser) {
    shortcut.set(fingerprint, own.site);
    return own.site;
  }
  const Guarded<SiteTable> sites;
  return sites->lent.empty() ? own.site : sites->lent.back();
}

LentSite::LentSite() : site_(python_site()) {
  if (site_) Guarded<SiteTable>()->lent.push_back(site_);
}

LentSite::~LentSite() {
  if (!site_) return;
  const Guarded<SiteTable> sites;
  sites->lent.erase(std::ranges::find(sites->lent, site_));
}

}  // namespace oversub::attribution
