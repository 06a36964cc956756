#pragma once

#include <atomic>
#include <list>
#include <map>
#include <memory>
#include <mutex>
#include <set>

#include "host/region.h"
#include "host/slab.h"
#include "ledger/exemption.h"

namespace oversub::host {

// The table of the program's large blocks. Every function needs a `Lock`, but the counters do not.
class Arrays {
 public:
  // Its holder is never paused, because the evictor needs it.
  class Lock {
   public:
    Lock();
    ~Lock();
    // The table's own mallocs and frees must not come back to it.
    static bool is_held();

   private:
    Exemption exemption_;
  };

  // Never destroyed: blocks are freed to the very end of the process.
  static Arrays& instance();

  // Notes a block that the allocator made.
  void add_ordinary(char* start, Bytes size);
  // Null, with errno set, on failure. `is_zero` says whether the memory is fresh.
  char* add_in_file(Bytes size, Bytes alignment, bool& is_zero);
  // Forgets the block. Returns whether the allocator must still free it, as it must if unknown.
  bool remove(char* start);

  // The size of a block that is at least partly in a file, or else 0.
  Bytes size_in_file(char* start) const;
  // Resizes such a block without copying; null if that cannot be done.
  char* resize_in_file(char* start, Bytes size);

  // Gives the largest ordinary block a region, so that it can move. Null, with errno set, if not.
  std::shared_ptr<Region> adopt_largest();
  // Keeps a range where it is from now on.
  bool pin(const char* start, Bytes size);
  bool is_in_file(const char* start, Bytes size) const;

  // Looks at which ordinary blocks the program has filled, to bring `untouched` down.
  void recount_untouched();

  void prepare_fork();
  void after_fork(bool in_child);

  ExtentStore store;
  std::set<std::shared_ptr<Region>> regions;

  std::atomic<Bytes> ordinary{0};   // in blocks that could be adopted
  std::atomic<Bytes> untouched{0};  // in ordinary blocks, and perhaps not in RSS yet
  std::atomic<Bytes> in_files{0};
  std::atomic<bool> any_private{false};  // some region has had pages of its own

 private:
  struct SlabInFile {
    Slab slab;
    std::shared_ptr<Region> region;
  };

  struct Block {
    Bytes size;
    Bytes untouched = 0;
    bool pinned = false;
    std::shared_ptr<Region> region;
    SlabInFile* slab = nullptr;

    bool is_adoptable() const { return !region && !pinned; }
  };

  char* add_in_slab(Bytes size, bool& is_zero);
  void add_region(const std::shared_ptr<Region>& region);
  void remove_region(std::shared_ptr<Region> region);
  std::set<ArrayFile*> files() const;

  std::map<char*, Block> blocks_;
  std::list<SlabInFile> slabs_;  // the one used last comes first
  std::weak_ptr<Region> newest_slab_;
};

}  // namespace oversub::host
