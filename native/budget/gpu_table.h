#pragma once

#include <string_view>

#include "base/bytes.h"
#include "budget/process_table.h"

// The file that one user's processes on one GPU share. Raise `kVersion` with any change to it.
namespace oversub {

struct alignas(64) GpuHeader : RosterHeader {
  static constexpr std::uint32_t kVersion = 1;

  // Counts the times that someone's needs have changed.
  std::atomic<std::uint32_t> changes;
  // The latest reading, for a process that cannot take one because it has no context yet.
  std::atomic<Bytes> total, unused;
};

struct alignas(64) GpuSeat : RosterSeat {
  std::atomic<std::uint64_t> budget;  // the same for the processes of one
  std::atomic<Bytes> held;
  std::atomic<Bytes> fixed;  // the part that it cannot give up
  // What it could put to use, `fixed` included, and how much of that its budget allows it.
  std::atomic<Bytes> demand, demand_on_card;
  std::atomic<bool> is_busy;
  std::atomic<Bytes> for_context;
};

struct GpuRoster : Roster<GpuHeader, GpuSeat> {
  using Roster::Roster;

  // With a seat for this process. Null if it is in no budget, or, with a notice, on failure.
  static GpuRoster* of(std::string_view uuid);

  Bytes wanted_for_contexts() const;
};

}  // namespace oversub
