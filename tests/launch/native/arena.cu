// Keeps its weights as llama.cpp does, in one allocation of 1 GiB, and its scratch memory in a
// mapping of its own. It passes over the weights three times, and prints how many sums are wrong.
#include <cuda.h>

#include <cstdio>
#include <cstdlib>
#include <vector>

#define MUST(call)                                        \
  if (const int status = call) {                          \
    std::fprintf(stderr, #call " gave %d\n", status);     \
    std::exit(3);                                         \
  }

constexpr unsigned kLayers = 64, kWords = 4 << 20, kThreads = 256, kBlocks = kWords / kThreads;
constexpr size_t kLayerSize = 4 * kWords;

__global__ void accumulate(unsigned* sums, const unsigned* weights) {
  const unsigned position = blockIdx.x * blockDim.x + threadIdx.x;
  sums[position] += weights[position];
}

unsigned* map_scratch(size_t size) {
  const CUmemLocation gpu{CU_MEM_LOCATION_TYPE_DEVICE, 0};
  const CUmemAllocationProp wanted{CU_MEM_ALLOCATION_TYPE_PINNED, CU_MEM_HANDLE_TYPE_NONE, gpu};
  const CUmemAccessDesc access{gpu, CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
  CUmemGenericAllocationHandle handle;
  CUdeviceptr address;
  MUST(cuMemCreate(&handle, size, &wanted, 0));
  MUST(cuMemAddressReserve(&address, size_t{32} << 30, 0, 0, 0));
  MUST(cuMemMap(address, size, 0, handle, 0));
  MUST(cuMemRelease(handle));
  MUST(cuMemSetAccess(address, size, &access, 1));
  return reinterpret_cast<unsigned*>(address);
}

int main() {
  unsigned* arena;
  MUST(cudaMalloc(&arena, kLayers * kLayerSize));
  std::vector<unsigned> words(kWords);
  for (unsigned layer = 0; layer < kLayers; ++layer) {
    for (unsigned index = 0; index < kWords; ++index) words[index] = index + layer;
    MUST(cudaMemcpy(arena + layer * kWords, words.data(), kLayerSize, cudaMemcpyHostToDevice));
  }
  unsigned* sums = map_scratch(kLayerSize);
  MUST(cudaMemset(sums, 0, kLayerSize));
  for (unsigned step = 0; step < 3 * kLayers; ++step) {
    accumulate<<<kBlocks, kThreads>>>(sums, arena + step % kLayers * kWords);
  }
  MUST(cudaMemcpy(words.data(), sums, kLayerSize, cudaMemcpyDeviceToHost));
  unsigned wrong = 0;
  for (unsigned index = 0; index < kWords; ++index) {
    wrong += words[index] != 3 * (kLayers * index + kLayers * (kLayers - 1) / 2);
  }
  std::printf("wrong: %u\n", wrong);
}
