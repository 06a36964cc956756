#include "model/graph.h"

#include <algorithm>

namespace sim {

Node* Graph::add(Command command, const std::vector<Node*>& dependencies) {
  static uint64_t last_id;
  auto node = std::make_shared<Node>();
  node->id = ++last_id;
  node->command = std::move(command);
  for (Node* dependency : dependencies) {
    auto found = std::ranges::find(nodes, dependency, &std::shared_ptr<Node>::get);
    require(found != nodes.end());
    node->dependencies.push_back(found - nodes.begin());
  }
  return nodes.emplace_back(node).get();
}

std::shared_ptr<Graph> Graph::clone() const {
  auto copy = std::make_shared<Graph>();
  copy->is_conditional_body = is_conditional_body;
  for (auto& node : nodes) {
    Node& added = *copy->nodes.emplace_back(std::make_shared<Node>(*node));
    if (auto* child = std::get_if<ChildGraph>(&added.command)) *child = (*child)->clone();
  }
  return copy;
}

void Graph::withdraw_handles() const {
  for (auto& node : nodes) {
    if (auto* child = std::get_if<ChildGraph>(&node->command)) (*child)->withdraw_handles();
    withdraw(*node);
  }
  withdraw(*this);
}

}  // namespace sim
