// An hour of a steady job with 10 GiB of data, half of it in the file if it reads any.
#include "policy/thrashing.h"

using namespace oversub;

extern "C" int seconds_until_thrashing(int percent_waiting, int used, int to_device,
                                       int from_spill) {
  ThrashMeter meter;
  for (int second = 0; second < 3600; ++second) {
    const Bytes scale = second * kGiB;
    const PagingTotals now{Instant(second * 1s), second * percent_waiting * 10ms, used * scale,
                           to_device * scale, from_spill * scale};
    if (meter.judge(now, 10 * kGiB, from_spill ? 5 * kGiB : 0, 10s)) return second;
  }
  return 0;
}
