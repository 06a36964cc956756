// Stands in for libnvidia-ml.so.1, over the simulated driver. GPU 0 has all that is allocated.
#include <unistd.h>

#include <cstdint>
#include <cstring>

extern "C" {

std::int64_t simCounter(const char* name);
int cuDevicePrimaryCtxGetState(int device, unsigned* flags, int* active);

std::uint64_t context_size = 100 << 20;
std::uint64_t other_size = 0;  // Held by process 77.
unsigned pid_offset = 0;       // As in a container.
int lists_processes = 1;
int initialised = 0;

struct Memory {
  unsigned version;
  unsigned long long total, reserved, free, used;
};

struct Process {
  unsigned pid;
  unsigned long long used;
  unsigned instances[2];
};

static std::uint64_t own_size(std::intptr_t gpu) {
  unsigned flags;
  int active = 0;
  cuDevicePrimaryCtxGetState(gpu, &flags, &active);
  return active ? context_size + (gpu == 0 ? simCounter("device_bytes") : 0) : 0;
}

int nvmlInit_v2() { return ++initialised, 0; }

int nvmlDeviceGetHandleByUUID(const char* uuid, std::intptr_t* gpu) {
  if (std::strlen(uuid) != 40 || std::strncmp(uuid, "GPU-", 4) != 0) return 6;
  *gpu = uuid[39] - '0';
  return std::strncmp(uuid + 22, "-0000-", 6) != 0;
}

int nvmlDeviceGetMemoryInfo_v2(std::intptr_t gpu, Memory* memory) {
  if (memory->version != 0x02000028) return 25;
  memory->total = 2ULL << 30;
  memory->used = own_size(gpu) + other_size;
  return 0;
}

int nvmlDeviceGetComputeRunningProcesses_v3(std::intptr_t gpu, unsigned* count, Process* list) {
  *count = 0;
  if (lists_processes && own_size(gpu)) list[(*count)++] = {getpid() + pid_offset, own_size(gpu)};
  if (lists_processes && other_size) list[(*count)++] = {77, other_size};
  return 0;
}

int nvmlDeviceGetGraphicsRunningProcesses_v3(std::intptr_t, unsigned* count, Process*) {
  return *count = 0;
}
}
