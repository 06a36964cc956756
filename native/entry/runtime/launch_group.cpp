#include "entry/runtime/launch_group.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <atomic>
#include <chrono>
#include <climits>
#include <cstdlib>

#include "base/descriptor.h"
#include "base/notice.h"
#include "base/own_threads.h"
#include "budget/ledger.h"
#include "gpu/registry.h"
#include "host/arrays/disk_traffic.h"
#include "host/arrays/stalls.h"

namespace oversub::launch_group {
namespace {

// A memfd that members open through the head's /proc entry, so a killed head leaves nothing behind.
// It starts as zeros, and has no lock for a member to die with.
struct Page {
  std::atomic<int> gpu_users;
  std::atomic<bool> spilled;
  std::atomic<Bytes> device_peak;
  std::atomic<Bytes> device_limit;
  std::atomic<double> stalled_seconds;
  std::atomic<Bytes> arrays_read, arrays_written;
  // Of each notice: a hash above kPidBits, and below them who said it.
  std::atomic<std::uint64_t> said[256];
};

constexpr int kPidBits = 22;
// The number is the version of Page. Another version's group is not joined.
constexpr std::string_view kName = "oversub-launch-group-2-";

struct Membership {
  Page* page;
  std::string link;  // to the head's descriptor
  std::string name;
  pid_t head = 0;  // Known only to the head and its forks.
  std::atomic<pid_t> counted{0};
};

std::atomic<Membership*> g_membership{nullptr};

// The head's number may have passed to another process.
bool leads_to_page(const std::string& link, const std::string& name) {
  char target[PATH_MAX];
  const ssize_t length = readlink(link.c_str(), target, sizeof target);
  return length > 0 && std::string_view(target, length) == "/memfd:" + name + " (deleted)";
}

Page* map_page(int file) {
  void* page = mmap(nullptr, sizeof(Page), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
  return page == MAP_FAILED ? nullptr : static_cast<Page*>(page);
}

// A process whose stderr leads elsewhere has other readers, who have not heard it.
bool said_by_another(std::string_view text) {
  struct stat destination = {};
  fstat(STDERR_FILENO, &destination);
  const std::uint64_t place = (destination.st_ino * 31 + destination.st_dev) * 0x9e3779b97f4a7c15;
  const std::uint64_t mine = (std::hash<std::string_view>{}(text) ^ place) << kPidBits | getpid();
  for (auto& slot : g_membership.load()->page->said) {
    std::uint64_t theirs = 0;
    if (slot.compare_exchange_strong(theirs, mine)) return false;
    if (theirs >> kPidBits == mine >> kPidBits) return theirs != mine;
  }
  return false;
}

bool enter(Page* page, const std::string& link, const std::string& name, pid_t head) {
  if (!page) return false;
  g_membership = new Membership{page, link, name, head};
  set_already_said(said_by_another);
  return true;
}

bool found() {
  const auto now = std::chrono::steady_clock::now().time_since_epoch().count();
  const std::string name = std::string(kName) + std::to_string(now);
  const int file = renumbered_high(memfd_create(name.c_str(), MFD_CLOEXEC));
  if (file < 0) return false;
  const std::string link = OwnLink(file).c_str();
  if (ftruncate(file, sizeof(Page)) == 0 && enter(map_page(file), link, name, getpid()))
    return true;
  close(file);
  return false;
}

}  // namespace

bool join() {
  if (g_membership) return true;
  const char* variable = std::getenv(kVariable);
  const std::string address = variable ? variable : "";
  const auto colon = address.find(':');
  if (!address.starts_with(kName) || colon == address.npos) return false;
  const std::string name = address.substr(0, colon), link = address.substr(colon + 1);
  if (!leads_to_page(link, name)) return false;
  const Descriptor file(open(link.c_str(), O_RDWR | O_CLOEXEC));
  return enter(map_page(file.get()), link, name, 0);
}

std::string join_or_found() {
  if (!join()) with_own_files([] { found(); });
  if (!g_membership) return "";
  const Membership& member = *g_membership;
  return member.name + ":" + member.link;
}

bool is_head() { return g_membership && g_membership.load()->head == getpid(); }

bool head_is_alive() {
  const Membership* member = g_membership;
  return member && leads_to_page(member->link, member->name);
}

void report() {
  Membership* member = g_membership;
  if (!member) return;
  Page& page = *member->page;
  const PagerStats stats = GpuRegistry::instance().stats();
  if (stats.device_limit > 0 && member->counted.exchange(getpid()) != getpid()) ++page.gpu_users;
  if (stats.spilled || Ledger::instance().spill.own_peak() > 0) page.spilled = true;
  raise_to(page.device_peak, stats.device_peak);
  raise_to(page.device_limit, stats.device_limit);
  raise_to(page.stalled_seconds, stats.stalled_seconds + host::seconds_stalled());
  report_host_arrays();
}

void report_host_arrays() {
  Membership* member = g_membership;
  if (!member) return;
  const host::DiskTraffic more = host::take_unreported_traffic();
  member->page->arrays_read += more.read;
  member->page->arrays_written += more.written;
  raise_to(member->page->stalled_seconds, host::seconds_stalled());
}

Tally tally() {
  if (!g_membership) return {};
  const Page& page = *g_membership.load()->page;
  return {page.gpu_users,       page.spilled,     page.device_peak,   page.device_limit,
          page.stalled_seconds, page.arrays_read, page.arrays_written};
}

}  // namespace oversub::launch_group
