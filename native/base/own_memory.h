#pragma once

#include "base/exemption.h"

namespace oversub {

// An exemption for code that frees none of the program's blocks, so that its frees take none of
// our locks. Otherwise any free may, however small the block: one that happens to start on a page
// could be an array. Hold one with every lock that malloc or a fork handler takes.
class OwnMemoryOnly {
 public:
  OwnMemoryOnly();
  ~OwnMemoryOnly();
  static bool active();

 private:
  Exemption exemption_;
};

}  // namespace oversub
