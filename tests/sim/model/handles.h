// Objects that callers hold by handle. A stale or foreign handle is an error, never a crash.
#pragma once

#include <memory>
#include <unordered_map>

#include "model/error.h"
#include "model/lock.h"

namespace sim {

struct Context;

struct Object {
  virtual ~Object() = default;
  Context* owner = nullptr;  // If set, the handle ends with that context.
};

using Handles = std::unordered_map<const void*, std::shared_ptr<Object>>;

template <class Handle>
Handle publish(const std::shared_ptr<Object>& object) {
  immortal<Handles>()[object.get()] = object;
  return reinterpret_cast<Handle>(object.get());
}

inline void withdraw(const Object& object) { immortal<Handles>().erase(&object); }

template <class T>
std::shared_ptr<T> find_object(auto handle) {
  auto found = immortal<Handles>().find(reinterpret_cast<const void*>(handle));
  return found == immortal<Handles>().end() ? nullptr : std::dynamic_pointer_cast<T>(found->second);
}

template <class T>
std::shared_ptr<T> object(auto handle, CUresult otherwise = CUDA_ERROR_INVALID_HANDLE) {
  auto found = find_object<T>(handle);
  require(found != nullptr, otherwise);
  return found;
}

}  // namespace sim
