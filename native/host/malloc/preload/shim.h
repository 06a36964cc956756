#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>

// What the preloaded library and liboversub.so know of each other.
namespace oversub::host {

// Smaller blocks are "small objects": they stay with the allocator, and never move.
inline constexpr std::size_t kSmallestArray = 128 << 10;

// Every block that is not the allocator's own starts at a multiple of this.
inline constexpr std::size_t kArrayAlignment = 4096;

// The allocator that the program would have had without us.
struct Allocator {
  void* (*malloc)(std::size_t);
  void* (*calloc)(std::size_t, std::size_t);
  void* (*realloc)(void*, std::size_t);
  void* (*memalign)(std::size_t, std::size_t);
  void (*free)(void*);
  std::size_t (*usable_size)(void*);
};

struct Request {
  std::size_t size;
  std::size_t alignment = 0;
  bool zeroed = false;
  const void* caller = nullptr;
};

struct Hooks {
  void* (*allocate)(const Request&);
  void* (*reallocate)(void*, const Request&);
  void (*free)(void*);
  std::size_t (*usable_size)(void*);
};

// Until `hooks` is set, the library passes every call on.
struct Shim {
  Allocator next{};
  bool next_is_glibc = false;
  std::atomic<const Hooks*> hooks{nullptr};
  // Requests of this size or more go to the hooks.
  std::atomic<std::size_t> threshold{SIZE_MAX};
};

inline constexpr char kShimSymbol[] = "oversub_shim_v2";

}  // namespace oversub::host
