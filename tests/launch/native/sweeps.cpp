// A CUDA program that knows nothing of oversub: sweeps PTX ARRAYS [destroy]
// It fills arrays of 4 MiB, adds to each twice, and prints how many words are wrong.
#include <cuda.h>

#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <fstream>
#include <sstream>
#include <vector>

#define MUST(call)                                    \
  if (const CUresult status = call) {                 \
    std::fprintf(stderr, #call " gave %d\n", status); \
    std::exit(3);                                     \
  }

constexpr std::uint64_t kWords = 1 << 20;

void launch(CUmodule module, const char* name, CUdeviceptr array, std::uint32_t value) {
  CUfunction kernel;
  MUST(cuModuleGetFunction(&kernel, module, name));
  std::uint64_t words = kWords;
  void* arguments[] = {&array, &words, &value};
  MUST(cuLaunchKernel(kernel, 256, 1, 1, 256, 1, 1, 0, nullptr, arguments, nullptr));
}

int main(int count, char** words) {
  std::stringstream ptx;
  ptx << std::ifstream(words[1]).rdbuf();
  CUcontext context;
  CUmodule module;
  MUST(cuInit(0));
  MUST(cuDevicePrimaryCtxRetain(&context, 0));
  MUST(cuCtxSetCurrent(context));
  MUST(cuModuleLoadData(&module, ptx.str().c_str()));

  std::vector<CUdeviceptr> arrays(std::atoi(words[2]));
  for (std::uint32_t index = 0; index < arrays.size(); ++index) {
    MUST(cuMemAlloc(&arrays[index], 4 * kWords));
    launch(module, "fill", arrays[index], index);
  }
  for (int sweep = 0; sweep < 2; ++sweep) {
    for (const CUdeviceptr array : arrays) launch(module, "add", array, 1);
  }
  std::uint64_t wrong = 0;
  std::vector<std::uint32_t> copy(kWords);
  for (std::uint32_t index = 0; index < arrays.size(); ++index) {
    MUST(cuMemcpyDtoH(copy.data(), arrays[index], 4 * kWords));
    for (std::uint32_t i = 0; i < kWords; ++i) wrong += copy[i] != i * 2654435761U + index + 2;
  }
  if (count > 3) MUST(cuDevicePrimaryCtxReset(0));
  std::printf("wrong: %lu\n", wrong);
}
