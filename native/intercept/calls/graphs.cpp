// CUDA graphs. A replay is one call, so the operands of all its nodes are read from the graph when
// it is instantiated or updated, and named together at each launch.
#include <set>
#include <unordered_map>

#include "gpu/pager/unpaged_memory.h"
#include "intercept/call.h"
#include "intercept/calls/unknown.h"
#include "intercept/operands/copy_extents.h"
#include "intercept/operands/graph_words.h"
#include "intercept/operands/pointer_tables.h"

namespace oversub {
namespace {

struct NodeUse {
  std::vector<std::uint64_t> words;
  std::vector<CopyExtents> copies;
  // The driver will not show what is inside, as with a conditional node.
  bool opaque = false;

  template <class Params>
  void add_kernel(const Params& params) {
    CUfunction function = params.func;
    if constexpr (requires { params.kern; }) {
      if (!function) function = reinterpret_cast<CUfunction>(params.kern);
    }
    const std::uint64_t blocks = std::uint64_t{params.gridDimX} * params.gridDimY * params.gridDimZ;
    scan_arguments({function, blocks, 0, 0, params.kernelParams, params.extra}, words);
  }
  template <class Params>
  void add_memset(const Params& params) {
    const Bytes size = span_of_rows(params.width * params.elementSize, params.height, params.pitch);
    copies.push_back({{params.dst, size}, {}});
  }
  template <class Params>
  void add_memory_operations(const Params& params) {
    for (const CUstreamBatchMemOpParams& each : std::span(params.paramArray, params.count)) {
      copies.push_back({{each.waitValue.address, 8}, {}});  // Where a write has its address too.
    }
  }
  void add_node(CUgraphNode node);
  void add_graph(CUgraph graph);
};

std::vector<CUgraphNode> nodes_of(CUgraph graph) {
  std::size_t count = 0;
  OVERSUB_CU(cuGraphGetNodes, graph, nullptr, &count);
  std::vector<CUgraphNode> nodes(count);
  if (count > 0) OVERSUB_CU(cuGraphGetNodes, graph, nodes.data(), &count);
  return nodes;
}

void NodeUse::add_graph(CUgraph graph) {
  for (const CUgraphNode node : nodes_of(graph)) add_node(node);
}

void NodeUse::add_node(CUgraphNode node) try {
  CUgraphNodeType type;
  OVERSUB_CU(cuGraphNodeGetType, node, &type);
  if (type == CU_GRAPH_NODE_TYPE_KERNEL) {
    CUDA_KERNEL_NODE_PARAMS params{};
    OVERSUB_CU(cuGraphKernelNodeGetParams, node, &params);
    add_kernel(params);
  } else if (type == CU_GRAPH_NODE_TYPE_MEMCPY) {
    CUDA_MEMCPY3D params{};
    OVERSUB_CU(cuGraphMemcpyNodeGetParams, node, &params);
    copies.push_back(extents_of(params));
  } else if (type == CU_GRAPH_NODE_TYPE_MEMSET) {
    CUDA_MEMSET_NODE_PARAMS params{};
    OVERSUB_CU(cuGraphMemsetNodeGetParams, node, &params);
    add_memset(params);
  } else if (type == CU_GRAPH_NODE_TYPE_GRAPH) {
    CUgraph child;
    OVERSUB_CU(cuGraphChildGraphNodeGetGraph, node, &child);
    add_graph(child);
  } else {
    opaque |= type >= CU_GRAPH_NODE_TYPE_BATCH_MEM_OP;  // Or conditional, or newer.
  }
} catch (const DriverError&) {
  opaque = true;
}

// The addresses that have been put into the nodes of any graph, by a capture or one by one.
// Thread-safe, and never destroyed.
class NodeWords {
 public:
  static NodeWords& instance() {
    static NodeWords& words = *new NodeWords;
    return words;
  }

  void add(std::span<const std::uint64_t> words) {
    for (const std::uint64_t word : words) {
      if (!is_live(word)) continue;
      if (Pager* pager = pagers().at(word)) pager->note_graph_use(word);
      std::lock_guard lock(mutex_);
      words_.insert(word);
    }
  }

  void append_to(std::vector<std::uint64_t>& words) {
    std::lock_guard lock(mutex_);
    std::erase_if(words_, [](std::uint64_t word) { return !is_live(word); });
    words.insert(words.end(), words_.begin(), words_.end());
  }

 private:
  static bool is_live(std::uint64_t word) {
    return pagers().at(word) ? pagers().extent_of(word).has_value()
                             : UnpagedMemory::instance().find(word).has_value();
  }

  std::mutex mutex_;
  std::set<std::uint64_t> words_;
};

// All of a graph's nodes together.
struct GraphUse : NodeUse {
  std::vector<std::uint64_t> addresses;  // Its words, and where its copies begin.
};

void sort_uniquely(std::vector<std::uint64_t>& words) {
  std::ranges::sort(words);
  words.erase(std::ranges::unique(words).begin(), words.end());
}

// What each executable graph uses. Thread-safe, and never destroyed.
class Graphs {
 public:
  static Graphs& instance() {
    static Graphs& graphs = *new Graphs;
    return graphs;
  }

  void read(CUgraphExec exec, CUgraph graph) {
    const OwnCalls own;
    Executable fresh;
    try {
      for (const CUgraphNode node : nodes_of(graph)) {
        fresh.nodes[node].add_node(node);
        protect(fresh.nodes[node]);
      }
    } catch (const DriverError&) {
      fresh.nodes[nullptr].opaque = true;
    }
    std::lock_guard lock(mutex_);
    executables_[exec] = std::move(fresh);
  }

  void change(CUgraphExec exec, CUgraphNode node, NodeUse use) {
    protect(use);
    std::lock_guard lock(mutex_);
    executables_[exec].nodes[node] = std::move(use);
    executables_[exec].merged.reset();
  }

  void forget(CUgraphExec exec) {
    std::lock_guard lock(mutex_);
    executables_.erase(exec);
  }

  std::shared_ptr<const GraphUse> use_of(CUgraphExec exec) {
    std::lock_guard lock(mutex_);
    const auto found = executables_.find(exec);
    if (found == executables_.end()) return nullptr;
    if (!found->second.merged) found->second.merged = merge(found->second);
    return found->second.merged;
  }

 private:
  struct Executable {
    std::unordered_map<CUgraphNode, NodeUse> nodes;
    std::shared_ptr<const GraphUse> merged;
  };

  static void protect(const NodeUse& use) {
    const auto note = [&](CUdeviceptr address) {
      if (Pager* pager = pagers().at(address)) pager->note_graph_use(address);
    };
    std::ranges::for_each(use.words, note);
    for (const CopyExtents& copy : use.copies) note(copy.target.address), note(copy.source.address);
  }

  static std::shared_ptr<const GraphUse> merge(const Executable& executable) {
    auto all = std::make_shared<GraphUse>();
    for (const auto& [node, use] : executable.nodes) {
      all->words.insert(all->words.end(), use.words.begin(), use.words.end());
      all->copies.insert(all->copies.end(), use.copies.begin(), use.copies.end());
      all->opaque |= use.opaque;
    }
    sort_uniquely(all->words);
    all->addresses = all->words;
    for (const CopyExtents& copy : all->copies) {
      all->addresses.insert(all->addresses.end(), {copy.target.address, copy.source.address});
    }
    sort_uniquely(all->addresses);
    return all;
  }

  std::mutex mutex_;
  std::unordered_map<CUgraphExec, Executable> executables_;
};

// What a node is being set to, in any of the calls that do so.
template <class Params>
NodeUse described_by(const Params& params) {
  const OwnCalls own;
  NodeUse use;
  const auto add = [&]<class Node>(const Node* node) {
    if (!node) return;
    if constexpr (std::is_same_v<Node, CUgraphNodeParams>) {
      if (node->type == CU_GRAPH_NODE_TYPE_KERNEL) use.add_kernel(node->kernel);
      if (node->type == CU_GRAPH_NODE_TYPE_MEMCPY)
        use.copies = {extents_of(node->memcpy.copyParams)};
      if (node->type == CU_GRAPH_NODE_TYPE_MEMSET) use.add_memset(node->memset);
      if (node->type == CU_GRAPH_NODE_TYPE_GRAPH) use.add_graph(node->graph.graph);
      if (node->type == CU_GRAPH_NODE_TYPE_BATCH_MEM_OP) use.add_memory_operations(node->memOp);
      if (node->type == CU_GRAPH_NODE_TYPE_CONDITIONAL) use.opaque = true;
      if (node->type <= CU_GRAPH_NODE_TYPE_CONDITIONAL) return;
      // The newer kinds are batches of copies.
      for (const CUdeviceptr address : paged_addresses_in(node, sizeof *node)) {
        use.copies.push_back({pagers().extent_of(address).value_or(Extent{}), {}});
      }
    } else if constexpr (std::is_same_v<Node, CUDA_BATCH_MEM_OP_NODE_PARAMS>) {
      use.add_memory_operations(*node);
    } else if constexpr (std::is_same_v<Node, CUDA_MEMCPY3D>) {
      use.copies = {extents_of(*node)};
    } else if constexpr (std::is_same_v<Node, CUDA_MEMSET_NODE_PARAMS>) {
      use.add_memset(*node);
    } else {
      use.add_kernel(*node);
    }
  };
  if constexpr (requires { params.nodeParams; }) add(params.nodeParams);
  if constexpr (requires { params.copyParams; }) add(params.copyParams);
  if constexpr (requires { params.memsetParams; }) add(params.memsetParams);
  if constexpr (requires { params.childGraph; }) use.add_graph(params.childGraph);
  return use;
}

void name_copies(Call& call, const NodeUse& use) {
  for (const CopyExtents& copy : use.copies) {
    call.operands.add_range(copy.target);
    call.operands.add_range(copy.source);
  }
}

void name_operands(Call& call, CUgraphExec graph, const NodeUse& use) {
  name_copies(call, use);
  // The graph may fill one table several times over, so all that each ever holds is named.
  PointerTables& tables = PointerTables::instance();
  std::vector<std::uint64_t>& words = call.operands.words() = use.words;
  if (use.opaque) NodeWords::instance().append_to(words);
  for (const CopyExtents& copy : use.copies) {
    if (copy.source.size == 0 || copy.target.size == 0) continue;
    call.operands.add_copy(copy);
    // A kernel after the copy may be given a table that is now only at its source.
    std::vector<std::uint64_t> stored{copy.source.address};
    BuiltTables::instance().follow(stored);
    words.insert(words.end(), stored.begin() + 1, stored.end());
  }
  if (!use.copies.empty()) tables.follow(words);
  for (const CopyExtents& copy : use.copies) {
    if (copy.source.size != copy.target.size) continue;
    tables.note_copy(copy.target, copy.source.address);
    std::vector<std::uint64_t> stored{copy.target.address};
    tables.follow(stored);
    words.insert(words.end(), stored.begin() + 1, stored.end());
  }
  call.operands.add_launch({.id = graph});
}

// If its copies cannot be kept, the process is poisoned, and the graph will never run.
template <class Params>
void set_node(Call& call, Params& params) {
  NodeUse use = described_by(params);
  note_graph_words(use.words);
  name_copies(call, use);
  if (!call.keep_operands()) return;
  if constexpr (requires { params.hGraphExec; }) {
    call.at_exit = [&params, use = std::move(use)](CUresult& result) {
      if (result == CUDA_SUCCESS) Graphs::instance().change(params.hGraphExec, params.hNode, use);
    };
  }
}

void add_node_changes(Handlers& handlers) {
  const auto set = [](Call& call, auto& params) { set_node(call, params); };
  OVERSUB_ON(kPaged, cuGraphAddKernelNode, set);
  OVERSUB_ON(kPaged, cuGraphAddKernelNode_v2, set);
  OVERSUB_ON(kPaged, cuGraphAddBatchMemOpNode, set);
  OVERSUB_ON(kPaged, cuGraphAddMemcpyNode, set);
  OVERSUB_ON(kPaged, cuGraphAddMemsetNode, set);
  OVERSUB_ON(kPaged, cuGraphAddNode, set);
  OVERSUB_ON(kPaged, cuGraphAddNode_v2, set);
  OVERSUB_ON(kPaged, cuGraphAddNode_v3, set);
  OVERSUB_ON(kPaged, cuGraphKernelNodeSetParams, set);
  OVERSUB_ON(kPaged, cuGraphKernelNodeSetParams_v2, set);
  OVERSUB_ON(kPaged, cuGraphBatchMemOpNodeSetParams, set);
  OVERSUB_ON(kPaged, cuGraphMemcpyNodeSetParams, set);
  OVERSUB_ON(kPaged, cuGraphMemsetNodeSetParams, set);
  OVERSUB_ON(kPaged, cuGraphNodeSetParams, set);
  OVERSUB_ON(kPaged, cuGraphNodeSetParams_v2, set);
  OVERSUB_ON(kPaged, cuGraphExecBatchMemOpNodeSetParams, set);
  OVERSUB_ON(kPaged, cuGraphExecKernelNodeSetParams, set);
  OVERSUB_ON(kPaged, cuGraphExecKernelNodeSetParams_v2, set);
  OVERSUB_ON(kPaged, cuGraphExecMemcpyNodeSetParams, set);
  OVERSUB_ON(kPaged, cuGraphExecMemsetNodeSetParams, set);
  OVERSUB_ON(kPaged, cuGraphExecChildGraphNodeSetParams, set);
  OVERSUB_ON(kPaged, cuGraphExecNodeSetParams, set);
}

}  // namespace

void note_graph_words(std::span<const std::uint64_t> words) { NodeWords::instance().add(words); }

std::vector<std::uint64_t> addresses_in(CUgraphExec graph) {
  const auto use = Graphs::instance().use_of(graph);
  return use ? use->addresses : std::vector<std::uint64_t>();
}

void add_graph_handlers(Handlers& handlers) {
  const auto instantiate = [](Call& call, auto& params) {
    call.at_exit = [&params](CUresult& result) {
      if (result == CUDA_SUCCESS) Graphs::instance().read(*params.phGraphExec, params.hGraph);
    };
  };
  OVERSUB_ON(kDecode, cuGraphInstantiate, instantiate);
  OVERSUB_ON(kDecode, cuGraphInstantiate_v2, instantiate);
  OVERSUB_ON(kDecode, cuGraphInstantiateWithFlags, instantiate);
  OVERSUB_ON_BOTH(kDecode, cuGraphInstantiateWithParams, _ptsz, instantiate);

  const auto update = [](Call& call, auto& params) {
    call.at_exit = [&params](CUresult& result) {
      if (result == CUDA_SUCCESS) Graphs::instance().read(params.hGraphExec, params.hGraph);
    };
  };
  OVERSUB_ON(kDecode, cuGraphExecUpdate, update);
  OVERSUB_ON(kDecode, cuGraphExecUpdate_v2, update);
  add_node_changes(handlers);

  const auto launch = [](Call& call, auto& params) {
    if (const auto use = Graphs::instance().use_of(call.work.graph)) {
      name_operands(call, call.work.graph, *use);
    }
    if (!call.use(call.work.stream)) params.hGraph = nullptr;
  };
  OVERSUB_ON_BOTH(kDecodedWork, cuGraphLaunch, _ptsz, launch);

  const auto destroy = [](Call&, auto& params) { Graphs::instance().forget(params.hGraphExec); };
  OVERSUB_ON(kDecode, cuGraphExecDestroy, destroy);
}

}  // namespace oversub
