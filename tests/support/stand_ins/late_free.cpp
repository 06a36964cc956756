// A library whose static destructor frees GPU memory. Loaded early, it is destroyed late.
#include <glob.h>
#include <unistd.h>

#include <cstdio>
#include <cstring>

extern "C" int cuMemFree_v2(unsigned long long address);

static int pager_threads() {
  int count = 0;
  glob_t threads;
  glob("/proc/self/task/*/comm", 0, nullptr, &threads);
  for (std::size_t index = 0; index < threads.gl_pathc; ++index) {
    char name[32] = "";
    if (FILE* file = std::fopen(threads.gl_pathv[index], "r")) {
      if (!std::fgets(name, sizeof name, file)) name[0] = 0;
      std::fclose(file);
    }
    count += !std::strcmp(name, "oversub-pager\n") || !std::strcmp(name, "oversub-mover\n");
  }
  globfree(&threads);
  return count;
}

static struct Owner {
  ~Owner() {
    // A thread is listed for a moment after it has been joined.
    for (int tries = 0; tries < 500 && pager_threads() > 0; ++tries) usleep(10'000);
    std::printf("freed: %d, pager threads: %d\n", cuMemFree_v2(address), pager_threads());
  }
  unsigned long long address = 0;
} owner;

extern "C" void free_at_exit(unsigned long long address) { owner.address = address; }
