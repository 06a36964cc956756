#pragma once

#include <string>

#include "base/bytes.h"
#include "base/clock.h"
#include "base/descriptor.h"
#include "observe/trace/format.h"

namespace oversub::trace {

// One process's file: a header, two slots for its latest state, and a log of frames. It is written
// and never mapped, so a full disk is an error code and not a signal. Not thread-safe. Make it
// `with_own_files`; it stays open for as long as the process lives.
class File {
 public:
  // Both throw std::runtime_error.
  static void begin_run(const std::string& path);
  // Takes `path` if this is the run's first process, and otherwise a new name beside it.
  File(const std::string& path, Bytes limit, Instant zero);
  File(const File&) = delete;
  File& operator=(const File&) = delete;

  static Bytes slot_size(Bytes limit);
  static Bytes log_start(Bytes limit) { return sizeof(format::Header) + 2 * slot_size(limit); }

  // False if the log has ended, because this or an earlier write failed.
  bool append(format::Piece frame);
  // The slots take turns, so one is whole whenever the process dies or a write fails.
  void replace_state(format::Piece frame);
  // Keeps the log, up to `end`, out of the page cache, which a cgroup would count. It may wait for
  // the disk, so one thread can call it while another writes.
  void shed_cache(Bytes end);

  Bytes size() const { return size_; }
  int error() const { return error_; }
  bool is_in_memory() const;

 private:
  bool is_still_ours() const;
  int write_at(Bytes offset, format::Piece bytes);
  int write_with_own_files(Bytes offset, format::Piece bytes);

  int descriptor_ = -1;
  FileIdentity identity_;
  Bytes slot_size_;
  Bytes size_;
  Bytes written_back_ = 0;
  int next_slot_ = 0;
  int error_ = 0;
};

}  // namespace oversub::trace
