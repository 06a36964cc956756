// Threads that write to an array and make blocking calls in quick succession, and count what is
// lost or cut short.
#include <poll.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <atomic>
#include <cstdint>
#include <future>
#include <span>
#include <thread>
#include <vector>

namespace {

constexpr std::size_t kMessage = 400'000;

std::atomic<bool> g_running;
std::atomic<int> g_faults;
std::vector<std::thread> g_threads;

void count_up(std::span<volatile std::int64_t> words, int (*rest)()) {
  for (std::int64_t round = 0; g_running; ++round) {
    for (std::size_t at = 0; at < words.size(); at += 512) {
      g_faults += words[at] != round;
      words[at] = round + 1;
    }
    g_faults += rest() != 0;
  }
}

void send_all(int socket) {
  std::vector<char> message(kMessage);
  for (char round = 1; g_running; ++round) {
    message.assign(kMessage, round);
    g_faults += write(socket, message.data(), kMessage) != kMessage;
    g_faults += usleep(50) != 0;
  }
  close(socket);
}

void receive_all(int socket, std::span<char> buffer) {
  for (char round = 1;; ++round) {
    char* place = &buffer[(round & 15) * kMessage];
    const ssize_t count = recv(socket, place, kMessage, MSG_WAITALL);
    if (count == 0) break;
    g_faults += count != kMessage;
    for (std::size_t at = 0; at < kMessage; at += 1000) g_faults += place[at] != round;
  }
  close(socket);
}

}  // namespace

extern "C" void start_traffic(std::int64_t* start, std::size_t size) {
  const std::size_t part = size / sizeof *start / 4;
  int sockets[2];
  socketpair(AF_UNIX, SOCK_STREAM, 0, sockets);
  g_running = true;
  const auto words = [&](int index) {
    return std::span<volatile std::int64_t>(start + index * part, part);
  };
  g_threads.emplace_back(count_up, words(0), [] { return 0; });
  g_threads.emplace_back(count_up, words(1), [] { return usleep(20); });
  g_threads.emplace_back(count_up, words(2), [] { return poll(nullptr, 0, 1); });
  g_threads.emplace_back(send_all, sockets[0]);
  g_threads.emplace_back(receive_all, sockets[1],
                         std::span(reinterpret_cast<char*>(start + 3 * part), size / 4));
}

extern "C" int stop_traffic() {
  g_running = false;
  for (std::thread& thread : g_threads) thread.join();
  g_threads.clear();
  return g_faults;
}

// It blocks every signal without the C library.
extern "C" int start_deaf_thread() {
  static std::promise<int> id;
  std::thread([] {
    const std::uint64_t all = ~0ULL;
    long result = SYS_rt_sigprocmask;
    register long size asm("r10") = sizeof all;
    asm volatile("syscall"
                 : "+a"(result)
                 : "D"(0), "S"(&all), "d"(0), "r"(size)
                 : "rcx", "r11", "memory");
    id.set_value(gettid());
    for (;;) pause();
  }).detach();
  return id.get_future().get();
}
