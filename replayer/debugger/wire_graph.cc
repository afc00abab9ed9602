#include "replayer/debugger/wire_graph.h"

#include <algorithm>

#include "replayer/debugger/wire_names.h"

namespace steptape {
namespace {

constexpr uint32_t kNoNode = ~uint32_t{0};

auto KeyOf(const Entry& entry) {
  return std::tuple<const std::string&, const std::string&, uint32_t, bool>(
      entry.node->name, *entry.graph, entry.call_in_graph, IsHeld(entry.node->kind));
}

std::optional<uint32_t> Find(const StringMap<uint32_t>& names, std::string_view name) {
  const auto found = names.find(name);
  return found == names.end() ? std::nullopt : std::optional(found->second);
}

}  // namespace

WireGraph::WireGraph(Trace& trace, Naming naming) {
  trace.ForEachDistinctStep([this](const Step& step) {
    AddNodesOf(step);
    return true;
  });
  if (naming != Naming::kAsRecorded) NameForServer(nodes_);
  if (naming == Naming::kForDump) NameForDump(nodes_);
  for (uint32_t i = 0; i < nodes_.size(); ++i)
    (nodes_[i].is_parameter() ? parameters_ : operators_).emplace(nodes_[i].name, i);
}

void WireGraph::AddNodesOf(const Step& step) {
  const Layout& layout = *step.layout;
  std::vector<uint32_t> indices;
  for (const Entry& entry : layout.entries()) {
    if (entry.node->kind == Kind::kBefore) {  // A debugger sees it as its parameter, inside the step.
      indices.push_back(kNoNode);
      continue;
    }
    const std::optional<uint32_t> known = IndexOf(entry);
    indices.push_back(known.value_or(nodes_.size()));
    if (!known) {
      by_key_.emplace(KeyOf(entry), nodes_.size());
      nodes_.push_back(
          {*entry.node, *entry.graph, entry.call_in_graph, layout.SourceOf(entry), {}, {}, entry.node->name});
    }
    std::vector<WireNode::Output>& outputs = nodes_[indices.back()].outputs;
    for (uint32_t slot = outputs.size(); slot < entry.node->outputs; ++slot) {
      const Tensor tensor(step, entry, slot);
      outputs.push_back({tensor.row().dtype, {tensor.shape().begin(), tensor.shape().end()}});
    }
  }
  for (const Entry& entry : layout.ops()) {
    std::vector<uint32_t>& inputs = nodes_[indices[entry.position]].inputs;
    for (const Edge& edge : entry.node->inputs) {
      const Entry* source = layout.Resolve(edge, entry);
      if (source != nullptr && indices[source->position] != kNoNode &&
          std::ranges::count(inputs, indices[source->position]) == 0)
        inputs.push_back(indices[source->position]);
    }
  }
}

std::optional<uint32_t> WireGraph::IndexOf(const Entry& entry) const {
  const auto found = by_key_.find(KeyOf(entry));
  return found == by_key_.end() ? std::nullopt : std::optional(found->second);
}

std::optional<uint32_t> WireGraph::IndexOf(const std::string& wire_name, bool is_parameter) const {
  if (!is_parameter) return Find(operators_, wire_name);
  const std::string_view leaf = std::string_view(wire_name).substr(wire_name.rfind('/') + 1);
  const std::optional<uint32_t> parameter = Find(parameters_, leaf);
  return parameter ? parameter : Find(operators_, leaf);  // A supplied graph has the batch among its parameters.
}

const Entry* WireGraph::EntryOf(uint32_t index, const Step& step) const {
  for (const Entry* entry : step.layout->Calls(nodes_[index].node.name)) {
    if (IndexOf(*entry) == index) return entry;
  }
  return nullptr;
}

}  // namespace steptape
