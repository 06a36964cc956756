// The calls that build, change and launch CUDA graphs.
#include "intercept/call.h"
#include "intercept/calls/unknown.h"
#include "intercept/graphs/executables.h"

namespace oversub {
namespace {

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

std::shared_ptr<Executable> executable(CUgraphExec handle) {
  return Executables::instance().find(handle);
}

// Runs `change` on the executable that the call names, once the driver has accepted the call.
void on_success(Call& call, CUgraphExec handle, auto change) {
  call.at_exit = [handle, change = std::move(change)](CUresult& result) {
    if (const auto changed = executable(handle); changed && result == CUDA_SUCCESS)
      change(*changed);
  };
}

// The same change, to another executable.
template <class Params>
CUresult repeat(const Params& p, CUgraphExec exec, CUgraphNode node) {
  const Driver& cu = driver();
  if constexpr (std::is_same_v<Params, cuGraphExecKernelNodeSetParams_v2_params>) {
    return cu.cuGraphExecKernelNodeSetParams(exec, node, p.nodeParams);
  } else if constexpr (std::is_same_v<Params, cuGraphExecNodeSetParams_params>) {
    return cu.cuGraphExecNodeSetParams(exec, node, p.nodeParams);
  } else if constexpr (requires { p.childGraph; }) {
    return cu.cuGraphExecChildGraphNodeSetParams(exec, node, p.childGraph);
  } else if constexpr (requires { p.copyParams; }) {
    return cu.cuGraphExecMemcpyNodeSetParams(exec, node, p.copyParams, p.ctx);
  } else if constexpr (requires { p.memsetParams; }) {
    return cu.cuGraphExecMemsetNodeSetParams(exec, node, p.memsetParams, p.ctx);
  }
  return CUDA_ERROR_NOT_SUPPORTED;
}

// If its copies cannot be kept, the process is poisoned, and the graph will never run.
template <class Params>
void set_node(Call& call, Params& params) {
  NodeUse use = described_by(params);
  for (const NodeUse::Kernel& kernel : use.kernels) note_graph_words(kernel.words);
  name_ranges(call.operands, use.copies);
  if (!call.keep_operands()) return;
  if constexpr (requires { params.hGraphExec; }) {
    on_success(call, params.hGraphExec, [&params, use = std::move(use)](Executable& changed) {
      const CUDA_KERNEL_NODE_PARAMS* kernel = nullptr;
      if constexpr (requires { kernel = params.nodeParams; }) kernel = params.nodeParams;
      const auto again = [&](CUgraphExec exec, CUgraphNode node) {
        return repeat(params, exec, node);
      };
      changed.set_node(params.hNode, use, again, kernel);
    });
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

  const auto other = [](Call& call, auto& params) {
    on_success(call, params.hGraphExec, [](Executable& changed) { changed.keep_whole(); });
  };
  OVERSUB_ON(kPaged, cuGraphExecHostNodeSetParams, other);
  OVERSUB_ON(kPaged, cuGraphExecEventRecordNodeSetEvent, other);
  OVERSUB_ON(kPaged, cuGraphExecEventWaitNodeSetEvent, other);

  const auto enable = [](Call& call, auto& params) {
    on_success(call, params.hGraphExec, [&params](Executable& changed) {
      changed.set_enabled(params.hNode, params.isEnabled);
    });
  };
  OVERSUB_ON(kAlways, cuGraphNodeSetEnabled, enable);
}

}  // namespace

void add_graph_handlers(Handlers& handlers) {
  const auto instantiate = [](Call& call, auto& params) {
    call.at_exit = [&params](CUresult& result) {
      if (result == CUDA_SUCCESS)
        Executables::instance().add(*params.phGraphExec)->read(params.hGraph);
    };
  };
  OVERSUB_ON(kDecode, cuGraphInstantiate, instantiate);
  OVERSUB_ON(kDecode, cuGraphInstantiate_v2, instantiate);
  OVERSUB_ON(kDecode, cuGraphInstantiateWithFlags, instantiate);
  OVERSUB_ON_BOTH(kDecode, cuGraphInstantiateWithParams, _ptsz, instantiate);

  const auto update = [](Call& call, auto& params) {
    call.at_exit = [&params](CUresult& result) {
      if (result != CUDA_SUCCESS) return;
      const auto known = executable(params.hGraphExec);
      (known ? known : Executables::instance().add(params.hGraphExec))->read(params.hGraph);
    };
  };
  OVERSUB_ON(kDecode, cuGraphExecUpdate, update);
  OVERSUB_ON(kDecode, cuGraphExecUpdate_v2, update);
  add_node_changes(handlers);

  const auto launch = [](Call& call, auto& params) {
    const auto known = executable(call.work.graph);
    if (!(known ? known->launch(call) : call.use(call.work.stream))) params.hGraph = nullptr;
  };
  OVERSUB_ON_BOTH(kDecodedWork, cuGraphLaunch, _ptsz, launch);

  const auto destroy = [](Call&, auto& params) {
    Executables::instance().remove(params.hGraphExec);
  };
  OVERSUB_ON(kDecode, cuGraphExecDestroy, destroy);
}

}  // namespace oversub
