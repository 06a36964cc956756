// A library for CUDA_INJECTION64_PATH that counts how often the driver initialises it.
#pragma GCC visibility push(default)
extern "C" {
int injections = 0;

int InitializeInjection() {
  ++injections;
  return 1;
}
}
#pragma GCC visibility pop
