#pragma once

#include <atomic>
#include <cstdint>
#include <string>
#include <vector>

// Where in the program something was allocated. Thread-safe; call it under an Exemption.
namespace oversub::attribution {

struct SourceLine {
  std::string file;  // In a compiled program, the binary; the line is then 0.
  std::string function;
  std::uint32_t line = 0;
};

// Equal stacks share one, which is never destroyed.
struct Site {
  std::vector<SourceLine> stack;  // The user's own line, then its callers. Empty if unknown.
  std::string label;              // "train.py:12 in step", safe to print.
  const Site* line = this;        // The same without the callers, which holders are grouped by.

  // Its number in the trace.
  std::uint32_t traced() const;

  mutable std::atomic<std::uint32_t> trace_number{0};
};

// Makes the table, and so registers its fork handlers.
void prepare_sites();

const Site* unknown_site();
const Site* site_of(std::vector<SourceLine> stack);

// Both look at the calling thread only, which need not hold the GIL.
struct PythonStack {
  std::uint64_t (*fingerprint)();     // Equal for equal stacks; 0 if there are no frames.
  std::vector<SourceLine> (*read)();  // Innermost first.
};

// Lines under `plumbing`, a list of folders, are never taken for the user's.
void read_python_stacks_with(PythonStack reader, std::vector<std::string> plumbing);
bool has_python();

// Of any thread's stack, innermost first. Null if there is no Python.
const Site* python_site_of(std::vector<SourceLine> stack);

// The calling thread's, or null if it runs no Python.
const Site* python_site();

// While one lives, threads with no line of their own, such as autograd's, take this thread's.
class LentSite {
 public:
  LentSite();
  ~LentSite();
  LentSite(const LentSite&) = delete;
  LentSite& operator=(const LentSite&) = delete;

 private:
  const Site* site_;
};

// With control characters replaced, and cut to about `longest` bytes.
std::string printable(std::string_view text, std::size_t longest = 80);

}  // namespace oversub::attribution
