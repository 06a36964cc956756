// Only its own thread changes a running frame, and the frame keeps its code object alive. So a
// thread can read its stack without the GIL, as long as it makes no object and counts no reference.
#include "entry/python/python_stack.h"

#include <Python.h>
#include <frameobject.h>
#include <pthread.h>

#include <cstring>
#include <thread>

#if PY_VERSION_HEX >= 0x030f0000 || defined(Py_GIL_DISABLED)
#define OVERSUB_UNKNOWN_FRAMES
#elif PY_VERSION_HEX >= 0x030b0000 && PY_VERSION_HEX < 0x030c0000
#include <internal/pycore_frame.h>
#endif

namespace oversub::python {
namespace {

constexpr int kDeepest = 256;

std::atomic<bool> g_stopped{false};
std::atomic<int> g_readers{0};

#if PY_VERSION_HEX >= 0x030c0000
// How _PyInterpreterFrame starts from 3.12 on; its header is not meant for C++.
struct FrameStart {
  std::uintptr_t executable;  // From 3.14 on, with a tag in its low bits.
  FrameStart* previous;
};
#endif

// Calls `visit(code, offset of the instruction in bytes)`, innermost first, while it says to go on.
template <class Visit>
void walk([[maybe_unused]] PyThreadState& thread, [[maybe_unused]] Visit visit) {
#if defined(OVERSUB_UNKNOWN_FRAMES)
#elif PY_VERSION_HEX >= 0x030c0000
#if PY_VERSION_HEX >= 0x030d0000
  auto* frame = reinterpret_cast<FrameStart*>(thread.current_frame);
#else
  auto* frame = reinterpret_cast<FrameStart*>(thread.cframe->current_frame);
#endif
  for (; frame; frame = frame->previous) {
    auto* code = reinterpret_cast<PyCodeObject*>(frame->executable & ~std::uintptr_t{3});
    // The interpreter's own frames have no code, or code with no line.
    if (!code || !PyCode_Check(code) || code->co_firstlineno == 0) continue;
    const int offset =
        PyUnstable_InterpreterFrame_GetLasti(reinterpret_cast<_PyInterpreterFrame*>(frame));
    if (!visit(*code, offset)) return;
  }
#elif PY_VERSION_HEX >= 0x030b0000
  for (auto* frame = thread.cframe->current_frame; frame; frame = frame->previous) {
    if (!visit(*frame->f_code, _PyInterpreterFrame_LASTI(frame) * 2)) return;
  }
#else
  for (auto* frame = thread.frame; frame; frame = frame->f_back) {
    if (!visit(*frame->f_code, frame->f_lasti * 2)) return;
  }
#endif
}

template <class Visit>
void for_each_frame(Visit visit) {
  struct Reading {
    Reading() { ++g_readers; }
    ~Reading() { --g_readers; }
  } reading;
  PyThreadState* thread = g_stopped ? nullptr : PyGILState_GetThisThreadState();
  if (!thread) return;
  int depth = 0;
  walk(*thread, [&](PyCodeObject& code, int offset) {
    visit(code, offset);
    return ++depth < kDeepest;
  });
}

// A notebook's next cell often gets the address of the last one's code, but has another name.
std::uint64_t end_of(PyObject* text) {
  const std::size_t size = PyUnicode_GET_LENGTH(text) * PyUnicode_KIND(text);
  const auto* end = static_cast<const char*>(PyUnicode_DATA(text)) + size;
  std::uint64_t words[2] = {};
  if (size >= sizeof words) {
    std::memcpy(words, end - sizeof words, sizeof words);
  } else {
    for (const char letter : std::string_view(end - size, size)) words[0] = words[0] * 257 + letter;
  }
  return words[0] * 31 + words[1];
}

std::uint64_t fingerprint() {
  std::uint64_t hash = 0;
  const auto mix = [&](std::uint64_t value) {
    const __uint128_t product = __uint128_t{hash ^ value} * 0x9e3779b97f4a7c15;
    hash = static_cast<std::uint64_t>(product ^ product >> 64);
  };
  for_each_frame([&](PyCodeObject& code, int offset) {
    mix(reinterpret_cast<std::uintptr_t>(&code) ^ static_cast<std::uint64_t>(offset) << 44);
    mix(end_of(code.co_filename) + code.co_firstlineno);
  });
  return hash;
}

// As os.fsencode would, but PyUnicode_AsUTF8 stores its result in the object.
std::string bytes_of(PyObject* text) {
  std::string bytes;
  for (Py_ssize_t index = 0; index < PyUnicode_GET_LENGTH(text); ++index) {
    const Py_UCS4 point = PyUnicode_READ_CHAR(text, index);
    if (point < 0x80 || (point >= 0xdc80 && point <= 0xdcff)) {
      bytes += static_cast<char>(point);
      continue;
    }
    int more = point < 0x800 ? 1 : point < 0x10000 ? 2 : 3;
    bytes += static_cast<char>(0xff80 >> more | point >> 6 * more);
    while (more-- > 0) bytes += static_cast<char>(0x80 | (point >> 6 * more & 0x3f));
  }
  return bytes;
}

std::vector<insight::SourceLine> read() {
  std::vector<insight::SourceLine> stack;
  for_each_frame([&](PyCodeObject& code, int offset) {
    std::string file = bytes_of(code.co_filename);
    if (file == "<shim>") return;  // Python 3.12's, wherever C calls Python.
    const int line = PyCode_Addr2Line(&code, offset);
    stack.push_back({std::move(file), bytes_of(code.co_name),
                     static_cast<std::uint32_t>(line > 0 ? line : code.co_firstlineno)});
  });
  return stack;
}

}  // namespace

insight::PythonStack own_stack_reader() {
  pthread_atfork(nullptr, nullptr, [] { g_readers = 0; });
  return {fingerprint, read};
}

void stop_reading_stacks() {
  g_stopped = true;
  while (g_readers > 0) std::this_thread::yield();
}

}  // namespace oversub::python
