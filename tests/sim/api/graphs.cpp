// Building, reading, updating and launching graphs.
#include <algorithm>
#include <list>
#include <span>
#include <utility>

#include "api/call.h"
#include "model/capture.h"
#include "model/module.h"

#undef cuGraphGetEdges

namespace sim {
namespace {

template <class T>
std::shared_ptr<T> graph_object(auto handle) {
  return object<T>(handle, CUDA_ERROR_INVALID_VALUE);
}

template <class T>
T& command_in(CUgraphNode node) {
  return out(std::get_if<T>(&graph_object<Node>(node)->command));
}

Launch launch_from(const CUDA_KERNEL_NODE_PARAMS* p) {
  require(p);
  return make_launch(p->func ? p->func : reinterpret_cast<CUfunction>(p->kern),
                     {p->gridDimX, p->gridDimY, p->gridDimZ},
                     {p->blockDimX, p->blockDimY, p->blockDimZ}, p->sharedMemBytes, p->kernelParams,
                     p->extra);
}

CUgraphNode add_node(CUgraph handle, std::span<const CUgraphNode> after, Command command) {
  auto graph = graph_object<Graph>(handle);
  std::vector<Node*> dependencies;
  for (CUgraphNode node : after) dependencies.push_back(graph_object<Node>(node).get());
  graph->add(std::move(command), dependencies);
  return publish<CUgraphNode>(graph->nodes.back());
}

// In a copy of the executable's graph, since queued launches keep theirs.
Node& node_to_change(CUgraphExec handle, CUgraphNode original) {
  auto exec = graph_object<GraphExec>(handle);
  exec->graph = exec->graph->clone();
  auto node = std::ranges::find(exec->graph->nodes, graph_object<Node>(original)->id, &Node::id);
  require(node != exec->graph->nodes.end());
  return **node;
}

CUgraphExecUpdateResult compare(const Graph& before, const Graph& after) {
  if (before.nodes.size() != after.nodes.size()) return CU_GRAPH_EXEC_UPDATE_ERROR_TOPOLOGY_CHANGED;
  for (size_t i = 0; i < before.nodes.size(); ++i) {
    const Node &a = *before.nodes[i], &b = *after.nodes[i];
    if (a.dependencies != b.dependencies) return CU_GRAPH_EXEC_UPDATE_ERROR_TOPOLOGY_CHANGED;
    if (a.command.index() != b.command.index()) return CU_GRAPH_EXEC_UPDATE_ERROR_NODE_TYPE_CHANGED;
    if (auto* child = std::get_if<ChildGraph>(&a.command)) {
      if (auto result = compare(**child, *std::get<ChildGraph>(b.command))) return result;
    }
  }
  return CU_GRAPH_EXEC_UPDATE_SUCCESS;
}

}  // namespace

SIM_CALL(cuGraphCreate, kInit, phGraph, flags) {
  require(!flags);
  out(phGraph) = publish<CUgraph>(std::make_shared<Graph>());
}

SIM_CALL(cuGraphDestroy, kInit, hGraph) { graph_object<Graph>(hGraph)->withdraw_handles(); }

SIM_CALL(cuGraphClone, kInit, phGraphClone, originalGraph) {
  auto graph = graph_object<Graph>(originalGraph);
  for (auto& node : graph->nodes) {
    require(type_of(node->command) != CU_GRAPH_NODE_TYPE_CONDITIONAL, CUDA_ERROR_NOT_SUPPORTED);
  }
  auto clone = graph->clone();
  for (auto& node : clone->nodes) node->cloned_from = std::exchange(node->id, Node::next_id());
  out(phGraphClone) = publish<CUgraph>(clone);
}

SIM_CALL(cuGraphNodeFindInClone, kInit, phNode, hOriginalNode, hClonedGraph) {
  auto clone = graph_object<Graph>(hClonedGraph);
  auto node =
      std::ranges::find(clone->nodes, graph_object<Node>(hOriginalNode)->id, &Node::cloned_from);
  require(node != clone->nodes.end());
  out(phNode) = publish<CUgraphNode>(*node);
}

SIM_CALL(cuGraphDestroyNode, kInit, hNode) {
  auto node = graph_object<Node>(hNode);
  node->graph->remove(*node);
}

SIM_CALL(cuGraphAddKernelNode_v2, kContext, phGraphNode, hGraph, dependencies, numDependencies,
         nodeParams) {
  out(phGraphNode) = add_node(hGraph, {dependencies, numDependencies}, launch_from(nodeParams));
}

SIM_CALL(cuGraphAddChildGraphNode, kInit, phGraphNode, hGraph, dependencies, numDependencies,
         childGraph) {
  out(phGraphNode) =
      add_node(hGraph, {dependencies, numDependencies}, graph_object<Graph>(childGraph)->clone());
}

SIM_CALL(cuGraphConditionalHandleCreate, kInit, pHandle_out, hGraph, ctx, defaultLaunchValue,
         flags) {
  if (defaultLaunchValue != 1 || !flags) not_modelled("conditions that are not always true");
  out(pHandle_out) = 1;
}

SIM_CALL(cuGraphAddNode_v2, kContext, phGraphNode, hGraph, dependencies, dependencyData,
         numDependencies, nodeParams) {
  CUDA_CONDITIONAL_NODE_PARAMS& conditional = out(nodeParams).conditional;
  if (nodeParams->type != CU_GRAPH_NODE_TYPE_CONDITIONAL ||
      conditional.type != CU_GRAPH_COND_TYPE_IF || conditional.size != 1) {
    not_modelled("adding other nodes than an `if` this way");
  }
  auto body = std::make_shared<Graph>();
  body->is_conditional_body = true;
  out(phGraphNode) = add_node(hGraph, {dependencies, numDependencies}, body);
  conditional.phGraph_out = &immortal<std::list<CUgraph>>().emplace_back(publish<CUgraph>(body));
}

SIM_CALL(cuGraphGetNodes, kInit, hGraph, nodes, numNodes) {
  auto graph = graph_object<Graph>(hGraph);
  size_t room = out(numNodes), count = graph->nodes.size();
  for (size_t i = 0; nodes && i < room; ++i) {
    nodes[i] = i < count ? publish<CUgraphNode>(graph->nodes[i]) : nullptr;
  }
  *numNodes = nodes ? std::min(room, count) : count;
}

SIM_CALL_SINCE(12030, cuGraphGetEdges_v2, kInit, hGraph, from, to, edgeData, numEdges) {
  auto graph = graph_object<Graph>(hGraph);
  require(!from == !to && (from || !edgeData));
  size_t room = out(numEdges), count = 0;
  for (auto& node : graph->nodes) {
    for (size_t dependency : node->dependencies) {
      if (from && count < room) {
        from[count] = publish<CUgraphNode>(graph->nodes[dependency]);
        to[count] = publish<CUgraphNode>(node);
        if (edgeData) edgeData[count] = {};
      }
      ++count;
    }
  }
  *numEdges = from ? std::min(room, count) : count;
}

SIM_CALL(cuGraphGetEdges, kInit, hGraph, from, to, numEdges) {
  cuGraphGetEdges_v2_body(hGraph, from, to, nullptr, numEdges);
}

SIM_CALL(cuGraphNodeGetType, kInit, hNode, type) {
  out(type) = type_of(graph_object<Node>(hNode)->command);
}

SIM_CALL(cuGraphKernelNodeGetParams_v2, kInit, hNode, nodeParams) {
  Launch& launch = command_in<Launch>(hNode);
  std::vector<void*>& pointers = graph_object<Node>(hNode)->argument_pointers;
  pointers.clear();
  for (auto [offset, size] : launch.function->parameters) {
    pointers.push_back(&launch.arguments[offset]);
  }
  auto [grid, block] = std::pair(launch.grid, launch.block);
  out(nodeParams) = {nullptr,        grid[0],  grid[1],  grid[2],
                     block[0],       block[1], block[2], launch.shared_bytes,
                     pointers.data()};
  auto* function = const_cast<Function*>(launch.function.get());
  if (function->is_kernel) {
    nodeParams->kern = reinterpret_cast<CUkernel>(function);
    function = function->as_function.get();
  }
  nodeParams->func = reinterpret_cast<CUfunction>(function);
}

SIM_CALL(cuGraphKernelNodeSetParams_v2, kContext, hNode, nodeParams) {
  command_in<Launch>(hNode) = launch_from(nodeParams);
}

SIM_CALL(cuGraphMemcpyNodeGetParams, kInit, hNode, nodeParams) {
  out(nodeParams) = command_in<Copy>(hNode).description;
}

SIM_CALL(cuGraphMemsetNodeGetParams, kInit, hNode, nodeParams) {
  out(nodeParams) = command_in<Memset>(hNode);
}

SIM_CALL(cuGraphChildGraphNodeGetGraph, kInit, hNode, phGraph) {
  require(!command_in<ChildGraph>(hNode)->is_conditional_body);
  out(phGraph) = publish<CUgraph>(command_in<ChildGraph>(hNode));
}

SIM_CALL(cuGraphInstantiateWithFlags, kContext, phGraphExec, hGraph, flags) {
  auto exec = std::make_shared<GraphExec>();
  exec->owner = &current_context();
  exec->graph = graph_object<Graph>(hGraph)->clone();
  exec->flags = flags;
  out(phGraphExec) = publish<CUgraphExec>(exec);
}

SIM_CALL(cuGraphExecGetFlags, kInit, hGraphExec, flags) {
  out(flags) = graph_object<GraphExec>(hGraphExec)->flags;
}

SIM_CALL(cuGraphExecDestroy, kInit, hGraphExec) { withdraw(*graph_object<GraphExec>(hGraphExec)); }

SIM_CALL(cuGraphExecUpdate_v2, kContext, hGraphExec, hGraph, resultInfo) {
  auto exec = graph_object<GraphExec>(hGraphExec);
  auto graph = graph_object<Graph>(hGraph)->clone();
  out(resultInfo) = {compare(*exec->graph, *graph)};
  require(resultInfo->result == CU_GRAPH_EXEC_UPDATE_SUCCESS, CUDA_ERROR_GRAPH_EXEC_UPDATE_FAILURE);
  // Its nodes are still named by those of the graph that it was made from.
  for (size_t i = 0; i < graph->nodes.size(); ++i) {
    graph->nodes[i]->id = exec->graph->nodes[i]->id;
    graph->nodes[i]->is_enabled = exec->graph->nodes[i]->is_enabled;
  }
  exec->graph = graph;
}

SIM_CALL(cuGraphExecKernelNodeSetParams_v2, kContext, hGraphExec, hNode, nodeParams) {
  out(std::get_if<Launch>(&node_to_change(hGraphExec, hNode).command)) = launch_from(nodeParams);
}

SIM_CALL(cuGraphExecMemsetNodeSetParams, kContext, hGraphExec, hNode, memsetParams, ctx) {
  require(memsetParams);
  out(std::get_if<Memset>(&node_to_change(hGraphExec, hNode).command)) = *memsetParams;
}

SIM_CALL(cuGraphExecChildGraphNodeSetParams, kContext, hGraphExec, hNode, childGraph) {
  ChildGraph& child = out(std::get_if<ChildGraph>(&node_to_change(hGraphExec, hNode).command));
  require(compare(*child, *graph_object<Graph>(childGraph)) == CU_GRAPH_EXEC_UPDATE_SUCCESS);
  child = graph_object<Graph>(childGraph)->clone();
}

SIM_CALL(cuGraphExecHostNodeSetParams, kContext, hGraphExec, hNode, nodeParams) {
  require(nodeParams);
  out(std::get_if<HostCall>(&node_to_change(hGraphExec, hNode).command)) = *nodeParams;
}

SIM_CALL(cuGraphNodeSetEnabled, kContext, hGraphExec, hNode, isEnabled) {
  node_to_change(hGraphExec, hNode).is_enabled = isEnabled;
}

SIM_CALL(cuGraphUpload, kContext, hGraph, hStream) {
  uncaptured_stream(hStream)->enqueue("an upload", nullptr,
                                      graph_object<GraphExec>(hGraph)->last_launch);
}

SIM_CALL(cuGraphLaunch, kContext, hGraph, hStream) {
  auto exec = graph_object<GraphExec>(hGraph);
  Job job = [graph = exec->graph](Access& memory) { execute(graph, memory); };
  // Launches of one graph never overlap, even in different streams.
  exec->last_launch = uncaptured_stream(hStream)->enqueue("a graph", job, exec->last_launch);
}

// CUPTI gives this form's first parameter another name.
SIM_ENTRY(cuGraphLaunch_ptsz, cuGraphLaunch_body, kContext, true, hGraphExec, hStream)

}  // namespace sim
