#include "replayer/analysis/findings/activations.h"

#include <set>

namespace steptape {

void ActivationFinder::Add(const StepView& view) {
  constexpr uint64_t kFewestUnits = 16;
  if (view.new_layout()) FindActivations(view);
  step_ = view.step().number;
  for (const Entry* entry : activations_) {
    const Summary* summary = view.SummaryOf(*entry);
    if (summary != nullptr && summary->all_finite() && summary->count >= kFewestUnits)
      Observe(view.At(*entry), streaks_);
  }
}

void ActivationFinder::Skim(const RollUp& rollup, StepChoice& choice) {
  std::set<std::string_view> names;
  for (const Entry* entry : activations_) names.insert(entry->node->name);
  for (const RollUpRow& row : names.empty() ? std::span<const RollUpRow>() : rollup.rows) {
    const std::optional<int64_t> step = WorstStep(row);
    if (step && names.contains(row.name)) return choice.steps.push_back(*step);
  }
}

void ActivationFinder::FindActivations(const StepView& view) {
  activations_.clear();
  std::optional<size_t> hidden;
  for (const Entry& entry : view.step().layout->ops()) {
    const Node& node = *entry.node;
    if (node.kind != Kind::kOutput || !IsInForwardPass(entry)) continue;
    const auto inputs = view.InputsOf(entry);
    if (view.ReadsParameter(entry)) hidden = activations_.size();
    if (node.outputs != 1 || entry.call > 0 || !node.meaning.effects.HasAny(watched_)) continue;
    // A module's output repeats that of its op.
    if (activations_.empty() || inputs.size() != 1 || inputs[0].entry != activations_.back())
      activations_.push_back(&entry);
  }
  // What follows the last trained layer is a prediction or a hinge loss. Those saturate when all goes well.
  if (hidden) activations_.resize(*hidden);
}

}  // namespace steptape
