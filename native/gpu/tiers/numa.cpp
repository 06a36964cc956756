#include "gpu/tiers/numa.h"

#include <algorithm>
#include <cinttypes>
#include <cstdio>
#include <map>
#include <memory>
#include <string>

namespace oversub::numa {
namespace {

using Text = std::unique_ptr<std::FILE, int (*)(std::FILE*)>;

Text open_text(const std::string& name) {
  return {std::fopen(("/sys/devices/system/node/" + name).c_str(), "re"), std::fclose};
}

std::string file_of(int node, const char* name) {
  return "node" + std::to_string(node) + "/" + name;
}

// "0-2,5" and "10 21" alike.
std::vector<int> read_numbers(const std::string& name) {
  std::vector<int> numbers;
  const Text text = open_text(name);
  for (int first, last; text && std::fscanf(text.get(), "%d", &first) == 1;) {
    if (std::fgetc(text.get()) != '-' || std::fscanf(text.get(), "%d,", &last) != 1) last = first;
    while (first <= last) numbers.push_back(first++);
  }
  return numbers;
}

}  // namespace

std::vector<int> nodes_with_memory() { return read_numbers("has_memory"); }

std::vector<int> pinnable_nodes(int origin) {
  std::vector<int> nodes = read_numbers("has_normal_memory");
  if (nodes.size() < 2) return nodes;
  const std::vector<int> online = read_numbers("online");
  const std::vector<int> distances = read_numbers(file_of(origin, "distance"));
  std::map<int, int> distance_to;
  for (std::size_t index = 0; index < std::min(online.size(), distances.size()); ++index) {
    distance_to[online[index]] = distances[index];
  }
  std::ranges::stable_sort(nodes, {}, [&](int node) { return distance_to[node]; });
  return nodes;
}

Bytes room_on(int node) {
  std::map<std::string, Bytes> sizes;
  const Text text = open_text(file_of(node, "meminfo"));
  for (char line[128], name[64]; text && std::fgets(line, sizeof line, text.get());) {
    Bytes kib;
    if (std::sscanf(line, "Node %*d %63[^:]: %" SCNu64, name, &kib) == 2) sizes[name] = kib * kKiB;
  }
  return excess(sizes["MemFree"] + sizes["Active(file)"] + sizes["Inactive(file)"],
                std::min(sizes["MemTotal"] / 16, 2 * kGiB));
}

}  // namespace oversub::numa
