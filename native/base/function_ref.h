#pragma once

namespace oversub {

template <class Signature>
class FunctionRef;

// A callable that is borrowed. Unlike std::function, it never allocates.
template <class Result, class... Arguments>
class FunctionRef<Result(Arguments...)> {
 public:
  template <class Callable>
  FunctionRef(const Callable& callable)
      : callable_(&callable), call_([](const void* held, Arguments... arguments) -> Result {
          return (*static_cast<const Callable*>(held))(arguments...);
        }) {}

  Result operator()(Arguments... arguments) const { return call_(callable_, arguments...); }

 private:
  const void* callable_;
  Result (*call_)(const void*, Arguments...);
};

}  // namespace oversub
