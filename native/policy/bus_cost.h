#pragma once

#include <optional>

namespace oversub {

// Whether one kind of launch is cheaper with its largest operands left in host memory, judged from
// its times on the GPU. Pure. A cost is a time, over that of loading the operands.
//
// A launch that ends too soon to have read its operands is tried once over the bus, and stays there
// for as long as that costs little.
class BusCost {
 public:
  // Counts a launch, and says whether its time is wanted.
  bool count() { return --until_sample_ <= 0; }
  // Whether the next launch that finds its operands in host memory should leave them there.
  bool wants_trial() const { return is_quick_ && !is_cheap() && until_trial_ <= 0; }
  bool is_cheap() const { return cost_ && *cost_ < kCheap; }
  // Over the bus. Nothing until a launch has been timed there.
  std::optional<double> cost() const { return cost_; }

  void note_on_device(double cost);
  void note_over_the_bus(double cost, bool was_trial);
  // The launch was timed, but the time says nothing.
  void note_void(bool was_trial);

 private:
  // Loads can run ahead of kernels, which reading over the bus cannot.
  static constexpr double kCheap = 0.4;

  void schedule_sample(bool soon);

  std::optional<double> cost_;
  bool is_quick_ = false;
  int samples_ = 0;
  long until_sample_ = 0;
  long until_trial_ = 0;  // In samples.
  int failed_trials_ = 0;
};

}  // namespace oversub
