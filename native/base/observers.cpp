#include "base/observers.h"

namespace oversub {
namespace {

constinit Observers g_observers{};

}  // namespace

const Observers& observers() { return g_observers; }

void set_observers(const Observers& table) { g_observers = table; }

Message with_host_holders(std::string_view text) {
  return Message("%.*s%s", static_cast<int>(text.size()), text.data(),
                 observers().describe_host_holders().c_str());
}

}  // namespace oversub
