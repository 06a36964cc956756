#include "policy/bus_cost.h"

#include <algorithm>
#include <cmath>
#include <numeric>

namespace oversub {
namespace {

// A GPU's memory is 20 to 100 times as fast as its bus, so a trial costs a few loads at worst.
constexpr double kQuick = 1.0 / 32;
constexpr int kFirstSamples = 4;
// A prime, so that it is not always the same layer of a model.
constexpr int kLaunchesPerSample = 13;
constexpr int kMostDoublings = 10;

}  // namespace

void BusCost::schedule_sample(bool soon) {
  samples_ = std::min(samples_ + 1, kFirstSamples);
  until_sample_ = soon || samples_ < kFirstSamples ? 0 : kLaunchesPerSample;
  until_trial_ = std::max(until_trial_ - 1, 0L);
}

void BusCost::note_on_device(double cost) {
  is_quick_ = cost < kQuick;
  schedule_sample(false);
}

void BusCost::note_over_the_bus(double cost, bool was_trial) {
  const bool was_cheap = is_cheap();
  cost_ = cost_ && !was_trial ? std::midpoint(*cost_, cost) : cost;
  schedule_sample(is_cheap() && cost >= kCheap);
  if (is_cheap()) {
    failed_trials_ = 0;
  } else if (was_trial || was_cheap) {
    // What it touches may depend on the data, so it is tried again, once this loss is small beside
    // the loads since.
    until_trial_ = std::lround(std::ldexp(1 + std::min(cost, 1e3), failed_trials_));
    failed_trials_ = std::min(failed_trials_ + 1, kMostDoublings);
  }
}

void BusCost::note_void(bool was_trial) {
  // Wrongly staying over the bus costs far more than timing another launch.
  was_trial ? note_over_the_bus(1, true) : schedule_sample(is_cheap());
}

}  // namespace oversub
