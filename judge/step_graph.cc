#include "judge/step_graph.h"

#include <set>
#include <utility>

#include "core/selector.h"
#include "judge/op_kinds.h"

namespace steptape {

StepGraph::StepGraph(std::shared_ptr<const Layout> layout)
    : layout_(std::move(layout)), inputs_(layout_->entries().size()), roles_(layout_->all().size()) {
  FindModelOutputs();
  bool backward_began = false;
  for (const Entry& entry : layout_->ops()) {
    const Node& node = *entry.node;
    for (const Edge& edge : node.inputs) {
      if (const Entry* producer = layout_->Resolve(edge, entry))
        inputs_[entry.position].push_back({producer, layout_->CallsAndSlot(edge.tensor).second});
    }
    has_gradients_ |= node.kind == Kind::kGradient;
    if (node.kind == Kind::kGradient || (node.kind == Kind::kLogged && NamesALoss(node.name))) {
      roles_[entry.position] = Role::kResult;
    } else if (node.kind == Kind::kOutput && node.phase == Phase::kBackward && !std::exchange(backward_began, true)) {
      if (const Entry* root = layout_->Resolve(node.forward, entry)) differentiated_.push_back(root);
    } else if (node.phase == Phase::kForward) {
      backward_began = false;
    }
  }
}

void StepGraph::FindModelOutputs() {
  std::set<std::string_view> paths;
  for (const Entry& entry : layout_->ops()) {
    if (IsModuleOutput(*entry.node)) paths.insert(entry.node->scope);
  }
  for (const Entry& entry : layout_->ops()) {
    if (!IsModuleOutput(*entry.node) || entry.node->phase != Phase::kForward) continue;
    bool enclosed = false;
    for (std::string_view path = entry.node->scope; !path.empty() && !enclosed;) {
      path = path.substr(0, path.find('.') == std::string_view::npos ? 0 : path.rfind('.'));
      enclosed = paths.contains(path);
    }
    if (!enclosed) roles_[entry.position] = Role::kModelOutput;
  }
}

Place JudgedStep::PlaceOf(const Entry& entry, uint32_t slot) const {
  const Node& node = *entry.node;
  return {number,
          segment.attempt,
          segment.rank,
          TensorName(node.name, slot, node.outputs),
          entry.call,
          node.type,
          node.scope,
          node.phase,
          layout().SourceOf(entry)};
}

std::optional<bool> JudgedStep::update_skipped() const {
  const std::span<const Entry* const> calls = layout().Calls(kUpdateSkipped);
  const Summary* flag = calls.empty() ? nullptr : SummaryOf(*calls.back());
  return flag != nullptr ? std::optional(flag->max > 0) : std::nullopt;
}

}  // namespace steptape
