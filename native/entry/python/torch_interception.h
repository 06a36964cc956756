// Decides which of PyTorch's operators pass through Python. All of it needs the GIL.
//
// That follows the overflow: none, those that must fit on the GPU, or all. It is all of them too
// while any call holds interception on.
#pragma once

#include <nanobind/nanobind.h>

#include "gpu/overflow_guard.h"

namespace oversub::python::interception {

// False if Python has raised an error.
[[nodiscard]] bool follow(Overflow now);

// Whether this thread's calls must be intercepted, whatever their size.
bool is_needed(Overflow now);

// Keeps every operator intercepted for the length of a call.
class Hold {
 public:
  // A backward pass holds for all threads, since autograd's own do its work.
  explicit Hold(bool for_all_threads = false);
  Hold(const Hold&) = delete;
  ~Hold();

  // False if Python has raised an error.
  explicit operator bool() const { return is_on_; }

 private:
  bool for_all_threads_;
  bool is_on_;
};

void bind(nanobind::module_& module);

}  // namespace oversub::python::interception
