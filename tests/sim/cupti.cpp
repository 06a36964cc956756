// libcupti: the callback API, for the driver's calls and for modules.
#include "model/abi.h"

SIM_EXPORT CUptiResult cuptiSubscribe(void** subscriber, sim::Callback callback, void* user) {
  if (!subscriber || !callback) return CUPTI_ERROR_INVALID_PARAMETER;
  return simSubscribe(subscriber, callback, user);
}

SIM_EXPORT CUptiResult cuptiGetVersion(uint32_t* version) {
  if (!version) return CUPTI_ERROR_INVALID_PARAMETER;
  *version = simCuptiVersion();
  return CUPTI_SUCCESS;
}

SIM_EXPORT CUptiResult cuptiUnsubscribe(void* subscriber) { return simUnsubscribe(subscriber); }

SIM_EXPORT CUptiResult cuptiEnableCallback(uint32_t enable, void* subscriber, int domain,
                                           uint32_t id) {
  return simEnableCallback(subscriber, domain, id, enable);
}

SIM_EXPORT CUptiResult cuptiEnableDomain(uint32_t enable, void* subscriber, int domain) {
  CUptiResult result = CUPTI_SUCCESS;
  for (uint32_t id = 1; id < CUPTI_DRIVER_TRACE_CBID_SIZE && result == CUPTI_SUCCESS; ++id) {
    result = cuptiEnableCallback(enable, subscriber, domain, id);
  }
  return result;
}

SIM_EXPORT CUptiResult cuptiGetResultString(CUptiResult result, const char** text) {
  if (!text) return CUPTI_ERROR_INVALID_PARAMETER;
  switch (result) {
#define NAME(code) \
  case code:       \
    *text = #code; \
    return CUPTI_SUCCESS;
    NAME(CUPTI_SUCCESS)
    NAME(CUPTI_ERROR_INVALID_PARAMETER)
    NAME(CUPTI_ERROR_NOT_SUPPORTED)
    NAME(CUPTI_ERROR_MULTIPLE_SUBSCRIBERS_NOT_SUPPORTED)
#undef NAME
    default:
      return CUPTI_ERROR_INVALID_PARAMETER;
  }
}
