#include "intercept/graphs/segments.h"

#include <set>

#include "intercept/graphs/stages.h"
#include "intercept/operands/variable_stores.h"

namespace oversub {
namespace {

// Enough to touch all of any operand.
constexpr std::uint64_t kCountlessThreads = std::uint64_t{1} << 48;

// Says, stage by stage, where a segment ends. The pager loads while earlier segments run, and needs
// room for both. So a segment adds about a chunk to what the one before it used.
class Packer {
 public:
  explicit Packer(Bytes device_limit)
      : most_new_(std::clamp(device_limit / 64, kGranule, 64 * kMiB)), most_(device_limit / 4) {}

  // Whether the stage that has these operands begins a new segment.
  bool add(std::span<const Extent> operands) {
    const auto [added, fresh] = growth(operands);
    // A large operand's kernel runs alone, so that its own traits say whether to page it in.
    const bool stands_alone = !is_first_ && std::max(fresh, new_) > 2 * most_new_;
    is_first_ = false;
    const bool is_full = stands_alone || (fresh > 0 && new_ > 0 && new_ + fresh > most_new_) ||
                         (added > 0 && size_ > 0 && size_ + added > most_);
    if (is_full) {
      previous_ = std::exchange(current_, {});
      size_ = new_ = 0;
    }
    const Growth grown = growth(operands);
    size_ += grown.added;
    new_ += grown.fresh;
    current_.insert(operands.begin(), operands.end());
    return is_full;
  }

 private:
  struct Growth {
    Bytes added = 0;
    Bytes fresh = 0;  // Not in the previous segment either.
  };

  Growth growth(std::span<const Extent> operands) const {
    Growth growth;
    for (const Extent& operand : operands) {
      if (current_.contains(operand)) continue;
      growth.added += operand.size;
      if (!previous_.contains(operand)) growth.fresh += operand.size;
    }
    return growth;
  }

  const Bytes most_new_, most_;
  std::set<Extent> previous_, current_;
  Bytes size_ = 0, new_ = 0;
  bool is_first_ = true;
};

// `nodes` are all those of `graph`, and of two or more `segments`, in order. A segment is a clone
// without the other nodes, since only a clone is sure to have every attribute, edge and user
// object. Halving keeps the cost at n log n.
void instantiate(CUgraph graph, std::span<const CUgraphNode> nodes, std::span<Segment> segments,
                 std::uint64_t flags) {
  std::size_t first = 0, end = 0;
  const std::size_t middle = segments.size() / 2;
  for (const std::span<Segment> half : {segments.first(middle), segments.subspan(middle)}) {
    first = end;
    for (const Segment& segment : half) end += segment.nodes.size();
    Graph part = clone_of(graph);
    std::vector<CUgraphNode> cloned(nodes.size());
    for (std::size_t index = 0; index < nodes.size(); ++index) {
      OVERSUB_CU(cuGraphNodeFindInClone, &cloned[index], nodes[index], part.get());
    }
    for (std::size_t index = 0; index < nodes.size(); ++index) {
      if (index < first || index >= end) OVERSUB_CU(cuGraphDestroyNode, cloned[index]);
    }
    const auto remaining = std::span(cloned).subspan(first, end - first);
    if (half.size() > 1) {
      instantiate(part.get(), remaining, half, flags);
      continue;
    }
    CUgraphExec exec;
    OVERSUB_CU(cuGraphInstantiate, &exec, part.get(), flags);
    half[0].exec.reset(exec);
    half[0].handles.assign(remaining.begin(), remaining.end());
    half[0].graph = std::move(part);
  }
}

}  // namespace

KernelTraits Segment::traits() const {
  KernelTraits all{.plain = true, .single_pass = true, .id = exec.get()};
  bool scatters = false;
  for (const NodeUse& node : nodes) {
    for (const auto& [kernel, words] : node.kernels) {
      all.plain &= kernel.plain;
      all.single_pass &= kernel.single_pass;
      all.threads += kernel.threads;
      scatters |= kernel.plain && !kernel.single_pass;
    }
  }
  if (!all.plain) all.threads = kCountlessThreads;
  all.plain |= scatters;  // So that all that it writes is searched for tables.
  return all;
}

void Segment::name(Operands& operands) const {
  use.name(operands);
  VariableStores& stores = VariableStores::instance();
  for (const NodeUse& node : nodes) {
    for (const auto& [kernel, words] : node.kernels) {
      stores.note_launch(kernel, words);
      stores.follow(kernel, operands.words());
    }
  }
  operands.add_launch(traits());
}

std::vector<Segment> cut_into_segments(CUgraph graph, const Pager& pager, std::uint64_t flags) {
  std::vector<Segment> segments;
  std::vector<CUgraphNode> order;
  std::vector<NodeUse> open;
  Packer packer(pager.device_limit());
  for (const std::vector<CUgraphNode>& stage : stages_of(graph)) {
    std::vector<NodeUse> uses(stage.size());
    for (std::size_t index = 0; index < stage.size(); ++index) uses[index].add_node(stage[index]);
    if (!std::ranges::all_of(uses, &NodeUse::is_movable)) return {};
    if (packer.add(GraphUse(uses).allocations(pager)))
      segments.emplace_back(std::exchange(open, {}));
    std::ranges::move(uses, std::back_inserter(open));
    order.insert(order.end(), stage.begin(), stage.end());
  }
  if (segments.empty()) return {};
  segments.emplace_back(std::move(open));
  instantiate(graph, order, segments, flags);
  auto origin = order.begin();
  for (Segment& segment : segments) {
    segment.origins.assign(origin, origin + segment.nodes.size());
    origin += segment.nodes.size();
  }
  return segments;
}

Graph clone_of(CUgraph graph) {
  CUgraph clone;
  OVERSUB_CU(cuGraphClone, &clone, graph);
  return Graph(clone);
}

}  // namespace oversub
