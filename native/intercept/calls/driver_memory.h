#pragma once

#include "intercept/call.h"

// GPU memory that is left to the driver. It cannot be paged, but counts against the device budget.
namespace oversub {

// Why a large allocation is not paged, and the cure beside a larger budget, if there is one.
struct Obstacle {
  std::string cause;
  std::string cure = "";
};

// One allocation's part of a pager's device budget.
class DriverCharge {
 public:
  // With an obstacle it is made at once, and may be refused. `failure::refuse` then has the reason.
  static std::optional<DriverCharge> make(Pager& pager, Bytes size,
                                          std::optional<Obstacle> obstacle);

  // The driver has answered. If our chunks were in its way, they move, and any `retry` asks again.
  // False, and nothing is charged, unless it has succeeded.
  bool settle(CUresult& result, const std::function<CUresult()>& retry);
  // It lasts until `refund_driver_memory` is given this address.
  void attach(CUdeviceptr address) const;

  void refund() const;

 private:
  DriverCharge(Pager& pager, Bytes size, Charge charge)
      : pager_(&pager), size_(size), charge_(charge) {}

  Pager* pager_;
  Bytes size_;
  Charge charge_;
  bool is_counted_ = false;
};

void refund_driver_memory(CUdeviceptr address);

// The pager of this context, unless managed memory serves it, which the device budget does not
// bind. Frameworks ask about memory, or map their own, before their first ordinary allocation.
Pager* open_pager_unless_managed(CUcontext context);

}  // namespace oversub
