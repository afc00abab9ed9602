#include "recorder/disk/arrangement.h"

#include <algorithm>
#include <numeric>
#include <unordered_map>

namespace steptape {
namespace {

constexpr uint32_t kHeldGroup = ~uint32_t{0};

bool IsHeld(const CapturedNode& node) { return IsHeld(node.known->node.kind); }

// Numbers the graphs in order of appearance.
std::vector<uint32_t> GroupOfEach(const std::vector<CapturedNode>& nodes) {
  std::unordered_map<std::string_view, uint32_t> numbers;
  std::vector<uint32_t> groups(nodes.size(), kHeldGroup);
  const std::string* graph = nullptr;
  uint32_t group = 0;
  for (size_t i = 0; i < nodes.size(); ++i) {
    if (IsHeld(nodes[i])) continue;
    if (graph == nullptr || *graph != nodes[i].known->graph) {
      graph = &nodes[i].known->graph;
      group = numbers.try_emplace(*graph, numbers.size()).first->second;
    }
    groups[i] = group;
  }
  return groups;
}

// The nodes that stay, as a reader sees them: ops as they ran, then the last value of each held tensor.
std::vector<uint32_t> ExecutionOrder(const std::vector<CapturedNode>& nodes) {
  std::vector<uint32_t> order, held;
  order.reserve(nodes.size());
  std::unordered_map<std::string_view, size_t, Hasher> held_at;
  for (uint32_t i = 0; i < nodes.size(); ++i) {
    if (!IsHeld(nodes[i])) {
      order.push_back(i);
    } else if (const auto [entry, added] = held_at.try_emplace(nodes[i].known->node.name, held.size()); added) {
      held.push_back(i);
    } else {
      held[entry->second] = i;
    }
  }
  order.insert(order.end(), held.begin(), held.end());
  return order;
}

ContentId Identify(std::span<const CapturedNode> nodes) {
  struct Key {
    ContentId node;
    int64_t stream, task;
  };
  std::vector<Key> keys;
  keys.reserve(nodes.size());
  for (const CapturedNode& node : nodes) keys.push_back({node.known->id, node.stream, node.task});
  return ContentIdOf(BytesOfElements(keys));
}

}  // namespace

Arrangement::Arrangement(CapturedStep& step) {
  const std::vector<uint32_t> groups = GroupOfEach(step.nodes);
  const std::vector<uint32_t> executed = ExecutionOrder(step.nodes);
  std::vector<uint32_t> stored = executed;
  const auto place = [&](uint32_t node) { return std::pair(groups[node], step.nodes[node].stream); };
  if (!std::ranges::is_sorted(stored, {}, place)) {
    std::ranges::stable_sort(stored, {}, place);
    std::vector<uint32_t> stored_at(step.nodes.size());
    for (uint32_t i = 0; i < stored.size(); ++i) stored_at[stored[i]] = i;
    for (const uint32_t node : executed) order_.push_back(stored_at[node]);
  }
  if (stored.size() < step.nodes.size() || !std::ranges::is_sorted(stored)) Reorder(step, stored);

  for (size_t first = 0, end = 0; first < stored.size(); first = end) {
    while (end < stored.size() && groups[stored[end]] == groups[stored[first]]) ++end;
    const std::span<const CapturedNode> nodes(step.nodes.data() + first, end - first);
    programs_.push_back({Identify(nodes), nodes});
  }
}

void Arrangement::Reorder(CapturedStep& step, const std::vector<uint32_t>& stored) {
  std::vector<CapturedNode> nodes;
  std::vector<TensorRow> rows;
  nodes.reserve(stored.size());
  rows.reserve(step.tensors.rows.size());
  new_rows_.assign(step.tensors.rows.size(), kDropped);
  for (const uint32_t index : stored) {
    CapturedNode& node = nodes.emplace_back(step.nodes[index]);
    const uint32_t captured_row = std::exchange(node.first_row, rows.size());
    for (uint32_t slot = 0; step.has_summaries && slot < node.known->node.outputs; ++slot) {
      new_rows_[captured_row + slot] = rows.size();
      rows.push_back(step.tensors.rows[captured_row + slot]);
    }
  }
  step.nodes = std::move(nodes);
  step.tensors.rows = std::move(rows);
  auto& reasons = step.tensors.skip_reasons;
  for (auto& [row, reason] : reasons) row = new_rows_[row];
  std::erase_if(reasons, [](const auto& reason) { return reason.first == kDropped; });
  std::ranges::sort(reasons);
}

std::optional<uint32_t> Arrangement::RowOf(uint32_t captured_row) const {
  const uint32_t row = new_rows_.empty() ? captured_row : new_rows_[captured_row];
  return row == kDropped ? std::nullopt : std::optional(row);
}

Program ToProgram(std::span<const CapturedNode> nodes) {
  Program program = {.graph = IsHeld(nodes.front()) ? "" : nodes.front().known->graph, .nodes = {}};
  program.nodes.reserve(nodes.size());
  for (const CapturedNode& captured : nodes) {
    Node& node = program.nodes.emplace_back(captured.known->node);
    node.stream = captured.stream;
    node.task = captured.task;
  }
  return program;
}

}  // namespace steptape
