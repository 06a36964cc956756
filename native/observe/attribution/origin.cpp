#include "observe/attribution/origin.h"

#include <execinfo.h>
#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <map>
#include <optional>
#include <set>
#include <span>

#include "base/loaded_library.h"
#include "observe/attribution/guarded.h"
#include "observe/attribution/symbols.h"

namespace oversub::attribution {
namespace {

constexpr int kDeepestFrame = 40;
constexpr std::size_t kNativeLines = 4;

// What lies between a caller and us.
constexpr std::string_view kConduits[] = {"liboversub", "libcuda.",   "libcudart", "libcupti",
                                          "libc.",      "libstdc++.", "libpthread"};
// Python's ways to call C, on behalf of the program.
constexpr std::string_view kForeignCalls[] = {"libffi", "_ctypes", "_cffi"};
// In the names of a statically linked runtime's functions, and of its templates.
constexpr std::string_view kRuntimeWords[] = {"cudart", "cudaMalloc", "cudaHostAlloc"};
constexpr std::pair<std::string_view, std::string_view> kLibraries[] = {
    {"libc10", kTorchName},
    {"libtorch", kTorchName},
    {"libcublas", "cuBLAS"},
    {"libcudnn", "cuDNN"},
    {"libcufft", "cuFFT"},
    {"libcusolver", "cuSOLVER"},
    {"libcusparse", "cuSPARSE"},
    {"libcurand", "cuRAND"},
    {"libcutensor", "cuTENSOR"},
    {"libnccl", "NCCL"},
    {"librmm", "RMM"},
    {"libcudf", "cuDF"},
    {"libcuml", "cuML"},
    {"xla_cuda_plugin", "JAX"},
    {"libtensorflow", "TensorFlow"},
    {"libggml", "ggml"},
    {"libbitsandbytes", "bitsandbytes"},
};

// One return address.
struct CodePoint {
  std::string path;
  std::uintptr_t offset = 0;
  std::string_view library;  // Empty for a conduit.
  bool is_vendors = false;
  std::optional<std::string> symbol;  // Looked up only for a program without Python.
};

struct CodePoints {
  std::map<void*, CodePoint> known;
  std::set<std::string, std::less<>> names;
};

bool starts_with_any(std::string_view text, std::span<const std::string_view> starts) {
  return std::ranges::any_of(starts, [&](std::string_view each) { return text.starts_with(each); });
}

std::string own_executable() {
  char path[4096];
  return {path, static_cast<std::size_t>(
                    std::max<ssize_t>(readlink("/proc/self/exe", path, sizeof path), 0))};
}

void name_library(CodePoint& point) {
  const std::string file = point.path.substr(point.path.rfind('/') + 1);
  if (starts_with_any(file, kConduits)) return;
  for (const auto& [start, name] : kLibraries) {
    if (file.starts_with(start)) point.library = name;
  }
  if (point.path.find("/cupy_backends/") != point.path.npos) point.library = kCupyName;
  point.is_vendors = !point.library.empty();
  if (point.is_vendors) return;
  point.library = file.empty() || starts_with_any(file, kForeignCalls) ||
                          point.path.find("/cuda/bindings/") != point.path.npos
                      ? kTheProgram
                      : *Guarded<CodePoints>()->names.insert(printable(file)).first;
}

CodePoint locate(void* address) {
  CodePoint point;
  LoadedLibrary::for_each([&](const LoadedLibrary& library) {
    const auto offset = library.offset_of(static_cast<char*>(address) - 1);  // Inside the call.
    if (offset) point = {std::string(library.path()), *offset};
  });
  if (point.offset == 0) return {};  // Generated code.
  name_library(point);
  if (point.path.empty()) point.path = own_executable();
  return point;
}

// It stays where it is, and only `symbol` changes, once and under the lock.
CodePoint& code_point(void* address) {
  if (const Guarded<CodePoints> points; points->known.contains(address)) {
    return points->known.at(address);
  }
  CodePoint point = locate(address);
  return Guarded<CodePoints>()->known.try_emplace(address, std::move(point)).first->second;
}

std::string symbol_of(CodePoint& point) {
  if (const Guarded<CodePoints> points; point.symbol) return *point.symbol;
  const std::string symbol = function_at(point.path, point.offset);
  const Guarded<CodePoints> points;
  return *(point.symbol = symbol);
}

// The offset is there for addr2line.
SourceLine native_line(const CodePoint& point, const std::string& symbol) {
  char offset[24];
  std::snprintf(offset, sizeof offset, "+%#zx", point.offset);
  return {point.path + offset, symbol.empty() ? "a function" : demangled(symbol)};
}

const Site* native_site(std::span<void*> frames) {
  std::vector<SourceLine> stack;
  for (void* address : frames) {
    CodePoint& point = code_point(address);
    if (point.library.empty() || point.is_vendors) continue;
    const std::string symbol = symbol_of(point);
    const auto is_in_symbol = [&](std::string_view word) {
      return symbol.find(word) != symbol.npos;
    };
    if (std::ranges::any_of(kRuntimeWords, is_in_symbol)) {
      stack.clear();  // What it called is the runtime's too.
    } else if (symbol != "_start" && stack.size() < kNativeLines) {
      stack.push_back(native_line(point, symbol));
    }
  }
  return site_of(std::move(stack));
}

}  // namespace

Origin find_origin() {
  void* buffer[kDeepestFrame];
  const std::span<void*> frames(buffer, backtrace(buffer, kDeepestFrame));
  Origin origin{kTheProgram, python_site(), false};
  for (void* address : frames) {
    const CodePoint& point = code_point(address);
    if (point.library.empty()) continue;
    origin.library = point.library;
    origin.is_torch_allocator = point.path.ends_with("/libc10_cuda.so");
    break;
  }
  if (!origin.site) origin.site = native_site(frames);
  return origin;
}

}  // namespace oversub::attribution
