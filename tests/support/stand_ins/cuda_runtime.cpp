// Stands in for the runtime library of CUDA 13.0.
extern "C" int cudaRuntimeGetVersion(int* version) {
  *version = 13000;
  return 0;
}
