#pragma once

#include <sys/resource.h>

namespace oversub {

inline rlim_t soft_limit(int resource) {
  rlimit limit{RLIM_INFINITY, RLIM_INFINITY};
  getrlimit(resource, &limit);
  return limit.rlim_cur;
}

}  // namespace oversub
