#pragma once

#include <cerrno>
#include <exception>

#include "base/function_ref.h"
#include "base/wakeup.h"

namespace oversub {

// Hands tasks to one thread, and waits for them. It has no lock, since a caller may be paused at
// any point, and it allocates nothing.
class TaskQueue {
 public:
  // errno and exceptions are as if the task had run here.
  void run(FunctionRef<void()> task) {
    Request request{task, errno, waiting_};
    while (!waiting_.compare_exchange_weak(request.next, &request)) {
    }
    added_.notify();
    for (auto ticket = finished_.ticket(); !request.is_done; ticket = finished_.ticket()) {
      finished_.wait(ticket, 1h);
    }
    errno = request.error;
    if (request.exception) std::rethrow_exception(request.exception);
  }

  [[noreturn]] void serve() {
    for (;;) {
      const auto ticket = added_.ticket();
      Request* next = waiting_.exchange(nullptr);
      if (!next) added_.wait(ticket, 1h);
      while (Request* request = next) {
        next = request->next;
        carry_out(*request);
      }
    }
  }

  // The callers were threads of the parent.
  void clear_after_fork() { waiting_ = nullptr; }

 private:
  struct Request {
    FunctionRef<void()> task;
    int error;
    Request* next;
    std::exception_ptr exception{};
    std::atomic<bool> is_done{false};
  };

  void carry_out(Request& request) {
    errno = request.error;
    try {
      request.task();
    } catch (...) {
      request.exception = std::current_exception();
    }
    request.error = errno;
    request.is_done = true;
    finished_.notify();
  }

  std::atomic<Request*> waiting_{nullptr};
  Wakeup added_;
  Wakeup finished_;
};

}  // namespace oversub
