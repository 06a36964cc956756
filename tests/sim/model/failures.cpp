#include "model/failures.h"

#include <cinttypes>
#include <cstdlib>
#include <map>
#include <sstream>

#include "model/error.h"
#include "model/lock.h"
#include "model/options.h"

namespace sim {
namespace {

struct Plan {
  uint64_t nth;
  CUresult status;
  uint64_t times;
};

struct Plans : std::map<std::string, Plan, std::less<>> {
  // SIM_FAIL=function:nth:status[:times],...
  Plans() {
    const char* text = std::getenv("SIM_FAIL");
    std::istringstream list(text ? text : "");
    for (std::string item; std::getline(list, item, ',');) {
      char function[64];
      uint64_t nth, times = 1;
      int status;
      int fields = std::sscanf(item.c_str(), "%63[^:]:%" SCNu64 ":%d:%" SCNu64, function, &nth,
                               &status, &times);
      if (fields < 3) reject_variable("SIM_FAIL");
      (*this)[function] = {nth, CUresult(status), times};
    }
  }
};

}  // namespace

void plan_failure(const std::string& function, uint64_t nth, CUresult status, uint64_t times) {
  immortal<Plans>()[function] = {nth, status, times};
}

void fail_if_planned(const char* function) {
  auto found = immortal<Plans>().find(function);
  if (found == immortal<Plans>().end()) return;
  Plan& plan = found->second;
  if (plan.nth > 1) {
    --plan.nth;
  } else if (plan.times > 0) {
    --plan.times;
    throw Error{plan.status};
  }
}

}  // namespace sim
