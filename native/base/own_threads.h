#pragma once

#include <span>

#include "base/function_ref.h"

// oversub's background threads, and the table of descriptors that they have to themselves. A
// program can neither see nor close what is in that table, and its own numbers are never taken.
// Threads that call the GPU's driver must stay in the program's table, where the driver's files
// are.
namespace oversub {

enum class Files { kOwn, kProgram };

// Starts a detached, exempt thread that takes none of the program's signals, and little of its
// address space. False if it cannot be started.
bool start_own_thread(const char* name, void (*run)(), Files = Files::kOwn);

// Each runs a task on a thread with that table, which may be this one, and waits for it. The task
// must be brief, and take no lock that a thread of the program can hold.
void with_own_files(FunctionRef<void()> task);
void with_program_files(FunctionRef<void()> task);

// For a file that is opened and closed at once. A thread of the program may do that in its table,
// as any library would; one in the background may not.
void with_brief_files(FunctionRef<void()> task);

// A forked child's own table starts empty. Call this before any of the above, to move these
// descriptors into it from the program's, under the same numbers.
void take_into_own_files(std::span<const int> descriptors);

// The path by which any thread, and any process that may look into this one, reaches a descriptor.
class OwnLink {
 public:
  OwnLink() = default;
  explicit OwnLink(int own_descriptor);
  const char* c_str() const { return path_; }

 private:
  char path_[48] = "";
};

// Renumbers a descriptor that has to be in the program's table, away from the low numbers that
// programs and shells count on. -1, with errno set, if that fails or if it was -1.
int renumbered_high(int descriptor);
// A new file that has no name, so renumbered. -1, with errno set, on failure. Allocates nothing.
int open_unnamed_file(const char* folder);

// Keeps the calling thread's small blocks out of glibc's arenas, each of which reserves 64 MiB of
// addresses. It takes the preloaded library.
void use_own_heap();

// Asks the scheduler to run the calling thread as soon as it wakes, in short turns.
void prefer_short_turns();

}  // namespace oversub
