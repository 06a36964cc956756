#pragma once

#include <atomic>
#include <list>
#include <map>
#include <memory>
#include <mutex>
#include <set>

#include "base/exemption.h"
#include "host/arrays/region.h"
#include "host/arrays/slab.h"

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
  // The same, but only the pages that have been touched are expected to take RAM. Past `huge_part`
  // they are kept small.
  void add_zeros(char* start, Bytes size, Bytes huge_part);
  // After the program has asked for huge pages in this range.
  void keep_pages_small(char* start, Bytes size);
  // Whether zeros of this size are likely to be filled, going by the program's earlier ones.
  bool expects_filling(Bytes size) const;
  void note_filled_zeros(Bytes size) {
    largest_filled_zeros_ = std::max(largest_filled_zeros_, size);
  }
  // What is left for the caller to write, once it no longer has the lock.
  struct Fresh {
    bool is_zero = true;
    Bytes header_size = 0;  // for `write_malloc_header`, if that is needed
  };
  // Null, with errno set, on failure.
  char* add_in_file(Bytes size, Bytes alignment, Fresh&);
  // Forgets the block. Returns whether the allocator must still free it, as it must if unknown.
  bool remove(char* start);

  // Forgets the regions that the program has unmapped without our seeing it.
  void forget_what_is_gone(const Mappings&);

  // The size of a block that is at least partly in a file, or else 0.
  Bytes size_in_file(char* start) const;
  // False for a block that we made, and that the allocator knows nothing of.
  bool is_allocators(char* start) const;
  // Resizes such a block without copying; null if that cannot be done.
  char* resize_in_file(char* start, Bytes size);

  // Gives the ordinary block with most in RAM a region, so that it can move. Null, with errno set,
  // if there is none.
  std::shared_ptr<Region> adopt_fullest();

  // For the part of the range that could move.
  void note_advice(char* start, Bytes size, int kind);
  Bytes bytes_in_files(const char* start, Bytes size) const;
  bool is_in_file(const char* start, Bytes size) const { return bytes_in_files(start, size) > 0; }

  // Each is for what the range has in files, and is false if the kernel refuses.
  bool make_private(char* start, Bytes size);
  bool make_zero(char* start, Bytes size);
  // Keeps a range where it is from now on.
  bool pin(char* start, Bytes size);

  // Looks at which ordinary blocks the program has filled, to bring `untouched` down. Tables of
  // zeros can be vast, so only those are looked at that are asked for.
  enum class Zeros { kNone, kInHugePages, kAll };
  void recount_untouched(Zeros zeros = Zeros::kNone);

  Bytes size_of_random_regions() const;

  void set_quick_to_come(Region& region, Bytes bytes) {
    quick_to_come += bytes - std::exchange(region.quick_to_come, bytes);
  }

  // For the blocks that could move, so that `cold_bytes` tells how much of them is out of use.
  void mark_cold() const;

  // Makes every array copy-on-write, so that parent and child do not see each other's writes.
  void prepare_fork();
  void after_fork_in_parent();
  // `take_leases` is given the child's descriptors of the files, which are in the program's table.
  void after_fork_in_child(void (*take_leases)(std::span<const int>));

  Advice advice;
  // Slabs then give each block a header, as other blocks in files have.
  bool frees_may_be_missed = false;
  ExtentStore store;
  std::set<std::shared_ptr<Region>> regions;

  std::atomic<Bytes> ordinary{0};         // in blocks that could be adopted
  std::atomic<Bytes> untouched{0};        // in ordinary blocks, and perhaps not in RSS yet
  std::atomic<Bytes> untouched_zeros{0};  // the part of that which may stay so
  std::atomic<Bytes> untouched_huge{0};   // the part of those zeros that may get huge pages
  std::atomic<Bytes> in_files{0};
  std::atomic<Bytes> quick_to_come{0};  // the part that was not cached lately, and has huge reads
  std::atomic<int> mlocks_under_way{0};
  std::atomic<bool> any_private{false};  // some region has had pages of its own

  // What the program is about to put in RAM.
  Bytes coming() const { return excess(untouched, untouched_zeros); }

 private:
  struct SlabInFile {
    Slab slab;
    std::shared_ptr<Region> region;
  };

  struct Block {
    Bytes size;
    Bytes untouched = 0;
    bool may_stay_zero = false;
    Bytes huge_part = 0;
    bool pinned = false;
    std::shared_ptr<Region> region;
    SlabInFile* slab = nullptr;

    bool has_small_pages() const { return may_stay_zero && huge_part < size; }
    bool is_adoptable() const { return !region && !pinned; }
  };

  using Blocks = std::map<char*, Block>;

  void insert(char* start, Block);
  Block extract(Blocks::iterator);
  void set_untouched(Block&, Bytes);
  template <class Visit>
  bool for_each_segment_in(char* start, Bytes size, Visit);
  char* add_in_slab(Bytes size, Fresh&);
  void add_region(const std::shared_ptr<Region>& region);
  void remove_region(std::shared_ptr<Region> region);
  void forget_region(std::shared_ptr<Region> region);
  std::set<ArrayFile*> files() const;

  Blocks blocks_;
  std::size_t blocks_of_zeros_ = 0;
  Bytes largest_filled_zeros_ = 0;
  // From one fork handler to the next.
  std::set<ArrayFile*> lent_files_;
  std::vector<int> leases_;
  bool fork_left_some_shared_ = false;
  std::list<SlabInFile> slabs_;  // the one used last comes first
  std::weak_ptr<Region> newest_slab_;
};

}  // namespace oversub::host
