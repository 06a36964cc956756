// Threads that allocate, resize, rewrite and free large blocks at random, and check every word.
#include <malloc.h>
#include <signal.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <cstdlib>
#include <random>
#include <thread>
#include <vector>

namespace {

std::atomic<int> g_errors{0};

void expect(bool condition) { g_errors += !condition; }

struct Block {
  std::uint64_t* words = nullptr;
  std::size_t count = 0;
  std::uint64_t mark = 0;

  void write(std::uint64_t new_mark) {
    mark = new_mark;
    for (std::size_t i = 0; i < count; ++i) words[i] = mark + i;
  }

  bool is_intact() const {
    std::uint64_t wrong = 0;
    for (std::size_t i = 0; i < count; ++i) wrong |= words[i] ^ (mark + i);
    return wrong == 0;
  }
};

void replace(Block& block, std::size_t count, std::mt19937_64& random) {
  const std::size_t size = count * 8;
  const int how = random() % 5;
  if (how > 1) free(block.words);
  void* memory = nullptr;
  if (how <= 1) {
    block.words = static_cast<std::uint64_t*>(memory = realloc(block.words, size));
    block.count = std::min(block.count, count);
    expect(block.is_intact());
  } else if (how == 2) {
    auto* words = static_cast<std::uint64_t*>(memory = calloc(count, 8));
    expect(std::all_of(words, words + count, [](auto word) { return word == 0; }));
  } else if (how == 3) {
    const std::size_t alignment = std::size_t{8} << random() % 20;
    expect(posix_memalign(&memory, alignment, size) == 0);
    expect(reinterpret_cast<std::uintptr_t>(memory) % alignment == 0);
  } else {
    memory = malloc(size);
  }
  expect(malloc_usable_size(memory) >= size);
  block = {static_cast<std::uint64_t*>(memory), count};
}

void check_in_fork(std::vector<Block>& blocks, Block& changed, std::mt19937_64& random) {
  const pid_t child = fork();
  changed.write(random() + (child == 0));
  if (child == 0) {
    replace(blocks[0], 1 << 20, random);
    blocks[0].write(7);
    _exit(g_errors || !std::ranges::all_of(blocks, &Block::is_intact));
  }
  int status = -1;
  waitpid(child, &status, 0);
  expect(status == 0);
}

void churn_thread(std::uint64_t seed, int steps, bool forks) {
  // As the threads of many libraries do.
  sigset_t all;
  sigfillset(&all);
  pthread_sigmask(SIG_BLOCK, &all, nullptr);

  std::mt19937_64 random(seed);
  std::vector<Block> blocks(40);
  for (int step = 1; step <= steps; ++step) {
    Block& block = blocks[random() % blocks.size()];
    expect(block.is_intact());
    const std::size_t scale = std::size_t{4096} << random() % 9;
    if (random() % 3) replace(block, scale + random() % scale, random);
    block.write(random());
    if (forks && step % 100 == 0) check_in_fork(blocks, block, random);
  }
  for (Block& block : blocks) {
    expect(block.is_intact());
    free(block.words);
  }
}

}  // namespace

extern "C" int churn(int seed, int thread_count, int steps, bool forks) {
  std::vector<std::jthread> threads;
  for (int i = 0; i < thread_count; ++i) {
    threads.emplace_back(churn_thread, seed * 100 + i, steps, forks && i == 0);
  }
  threads.clear();
  return g_errors;
}
