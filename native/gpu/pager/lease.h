#pragma once

#include <span>

#include "gpu/pager/built_tables.h"
#include "gpu/pager/demand.h"
#include "gpu/pager/write_log.h"

namespace oversub {

// A range of addresses that a call may touch.
struct Operand {
  enum class Use : std::uint8_t {
    kDense,     // Wanted on the GPU.
    kStreamed,  // Gone through once: as cheap over the bus, unless it is used again soon.
    kListed,    // Named by a pointer table that may be out of date.
    kInPlace,   // Copied to or from a tile, over the bus if it is not on the GPU.
  };

  Extent extent;
  Use use = Use::kDense;
  // If it is used sparsely, about how much of it: cheaper over the bus, until that adds up.
  Bytes touched = 0;

  bool is_sparse() const { return touched > 0; }
};

// The operands of a call that is inside the driver. Reused from call to call.
struct Lease {
  // Set by the caller.
  Timeline* stream = nullptr;
  std::span<const Place> places;
  const void* kernel = nullptr;
  // That of BuiltTables before the operands were worked out, if they depend on it.
  std::optional<std::uint64_t> tables_version;
  // Its kernel builds a table, whose users touch as little of the sparse operands as it does.
  bool is_cheap_for_users = false;

  std::vector<Want> wants;
  std::vector<std::size_t> streams;  // The wants that are streamed.
  Bytes bytes = 0;
  bool is_fast = false;  // It covers everything.
  bool is_in_backlog = false;
  bool open = false;            // The table search has it in its list.
  bool leaves_on_host = false;  // An operand, for being used sparsely.
  bool builds_table = false;    // With the address of such an operand in it.

  // Whether a table has been found since the operands were worked out.
  bool is_out_of_date() const {
    return tables_version && *tables_version != BuiltTables::instance().version();
  }
};

}  // namespace oversub
