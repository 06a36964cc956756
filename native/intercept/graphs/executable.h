#pragma once

#include <set>
#include <unordered_map>

#include "base/function_ref.h"
#include "intercept/call.h"
#include "intercept/graphs/segments.h"

namespace oversub {

// One of the program's executable graphs. It is launched whole if its operands fit on the GPU, and
// otherwise in segments, which are cut from a clone of its source graph. Thread-safe.
class Executable {
 public:
  using Update = FunctionRef<CUresult(CUgraphExec, CUgraphNode)>;

  // In the context that is current.
  explicit Executable(CUgraphExec handle);
  ~Executable();

  // These four follow a call of the program's that has succeeded. `repeat` makes that call again,
  // for a segment. `kernel` is given if it sets a kernel's parameters.
  void read(CUgraph graph);
  void set_node(CUgraphNode node, NodeUse use, Update repeat,
                const CUDA_KERNEL_NODE_PARAMS* kernel);
  void set_enabled(CUgraphNode node, bool is_enabled);
  // Until the next `read`.
  void keep_whole();

  // False if the program's own call must then be cancelled: it has failed, or has been carried out
  // here.
  [[nodiscard]] bool launch(Call& call);

  CUcontext context() const { return context_; }
  std::vector<std::uint64_t> addresses();
  std::vector<SegmentWords> launched_segments();

 private:
  enum class Launched { kNever, kWhole, kInSegments };

  const GraphUse& whole();
  bool needs_segments(const Call& call);
  bool cut(const Pager& pager);
  bool follow(CUgraphNode node, const NodeUse& use, Update repeat,
              const CUDA_KERNEL_NODE_PARAMS* kernel);
  void drop_clone();
  CUresult follow_previous_launch(CUstream stream, Launched next);
  void launch_segments(Call& call);

  const CUgraphExec handle_;
  CUcontext context_ = nullptr;
  cuuint64_t flags_ = 0;

  // Held through a launch in segments, so that those of two threads do not interleave.
  std::mutex mutex_;
  std::vector<NodeUse> nodes_;
  std::unordered_map<CUgraphNode, std::size_t> positions_;  // In `nodes_`.
  std::optional<GraphUse> whole_;
  std::set<CUgraphNode> disabled_;  // An update leaves them so.

  Graph clone_;  // The program may change or destroy its own.
  std::vector<Segment> segments_;
  // By the clone's nodes: the segment, and the position in it.
  std::unordered_map<CUgraphNode, std::pair<Segment*, std::size_t>> places_;
  Launched launched_ = Launched::kNever;
  Event after_segments_;
};

}  // namespace oversub
