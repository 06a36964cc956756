// A program on CUDA's runtime that knows nothing of oversub: sweeps ARRAYS
// It fills arrays of 64 MiB, adds to each twice, and prints how many words are wrong.
#include <cstdio>
#include <cstdlib>
#include <vector>

#define MUST(call)                                                      \
  if (const cudaError_t status = call) {                                \
    std::fprintf(stderr, #call " gave %s\n", cudaGetErrorName(status)); \
    std::exit(3);                                                       \
  }

constexpr unsigned kWords = 16 << 20, kThreads = 256, kBlocks = kWords / kThreads;

__device__ unsigned position() { return blockIdx.x * blockDim.x + threadIdx.x; }

__global__ void fill(unsigned* data, unsigned seed) { data[position()] = position() * 7 + seed; }

__global__ void add(unsigned* data) { ++data[position()]; }

__global__ void check(const unsigned* data, unsigned seed, unsigned* wrong) {
  if (data[position()] != position() * 7 + seed) atomicAdd(wrong, 1);
}

int main(int, char** words) {
  std::vector<unsigned*> arrays(std::atoi(words[1]));
  for (unsigned index = 0; index < arrays.size(); ++index) {
    MUST(cudaMalloc(&arrays[index], 4 * kWords));
    fill<<<kBlocks, kThreads>>>(arrays[index], index);
  }
  for (int sweep = 0; sweep < 2; ++sweep) {
    for (unsigned* array : arrays) add<<<kBlocks, kThreads>>>(array);
  }
  unsigned *counter, wrong, last;
  MUST(cudaMalloc(&counter, 4));
  MUST(cudaMemset(counter, 0, 4));
  for (unsigned index = 0; index < arrays.size(); ++index) {
    check<<<kBlocks, kThreads>>>(arrays[index], index + 2, counter);
  }
  MUST(cudaGetLastError());
  MUST(cudaMemcpy(&wrong, counter, 4, cudaMemcpyDeviceToHost));
  MUST(cudaMemcpy(&last, arrays[0] + 1, 4, cudaMemcpyDeviceToHost));
  for (unsigned* array : arrays) MUST(cudaFree(array));
  std::printf("wrong: %u, sample: %u\n", wrong, last);
}
