#include "judge/step_graph.h"

#include <set>
#include <utility>

#include "core/selector.h"
#include "core/text.h"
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
    if (node.kind == Kind::kGradient) last_gradient_ = &entry;
    has_later_writes_ |= node.Is(TensorRole::kLaterWrite);
    if (node.kind == Kind::kGradient || node.Is(TensorRole::kLoss)) {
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
    if (entry.node->Has(Effect::kModule)) paths.insert(entry.node->scope);
  }
  for (const Entry& entry : layout_->ops()) {
    if (!entry.node->Has(Effect::kModule) || entry.node->phase != Phase::kForward) continue;
    bool enclosed = false;
    for (std::string_view path = entry.node->scope; !path.empty() && !enclosed;) {
      path = ParentPath(path);
      enclosed = paths.contains(path);
    }
    if (!enclosed || entry.node->Is(TensorRole::kModelOutput)) roles_[entry.position] = Role::kModelOutput;
  }
}

bool StepGraph::ReadsUpdated(const Entry& reader, const Entry& parameter) const {
  // Master weights are copied group by group, each after its own update.
  if (parameter.node->Is(TensorRole::kMasterWeight))
    return !layout().updates().empty() && reader.position > layout().updates().front()->position;
  const Entry* update = layout().LastUpdateOf(parameter);
  if (update == nullptr)
    return *reader.graph == kEvaluationPass && last_gradient_ != nullptr && reader.position > last_gradient_->position;
  return reader.position > update->position && (IsForward(*reader.node) || reader.node->Is(TensorRole::kLaterWrite));
}

const Entry& WholeLoss(const StepGraph& graph, const Entry& term) {
  const Entry* loss = &term;
  for (const Entry& entry :
       graph.layout().ops().subspan(std::min<size_t>(term.position + 1, graph.layout().ops().size()))) {
    if (!IsForward(*entry.node)) break;
    if (entry.node->Has(Effect::kAdd) && std::ranges::count(graph.InputsOf(entry), loss, &StepGraph::Input::entry) > 0)
      loss = &entry;
  }
  return *loss;
}

Place JudgedStep::PlaceOfWriter(const Entry& entry) const {
  Place place = PlaceOf(entry);
  if (!IsHeld(entry.node->kind) || !IsTrained(*entry.node) || !place.op_type.empty()) return place;
  const Entry* owner = layout().OwnerOf(entry);
  if (const Entry* update = layout().LastUpdateOf(owner != nullptr ? *owner : entry)) {
    place.op_type = update->node->type;
    place.source = update->node->source;
    place.lines = update->node->lines;
  }
  return place;
}

std::optional<bool> JudgedStep::update_skipped() const {
  const std::span<const Entry* const> calls = layout().Calls(kUpdateSkipped);
  const Summary* flag = calls.empty() ? nullptr : SummaryOf(*calls.back());
  return flag != nullptr ? std::optional(flag->max > 0) : std::nullopt;
}

}  // namespace steptape
