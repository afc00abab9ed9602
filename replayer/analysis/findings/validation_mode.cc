#include "replayer/analysis/findings/validation_mode.h"

#include <fmt/format.h>

#include <algorithm>

#include "replayer/analysis/findings/eval_noise.h"

namespace steptape {
namespace {

// Whether it does something that it would not do in eval() mode.
bool ActsAsInTraining(const Entry& op, const StepView& view) {
  const Node& node = *op.node;
  if (node.Has(Effect::kPrimitive)) return node.Has(Effect::kRandom) && Regularises(op, view);
  if (node.meaning.training != Flag::kYes || view.SummaryOf(op) == nullptr) return false;
  const std::span<const StepView::Input> inputs = view.InputsOf(op);
  const Summary* input = inputs.size() == 1 ? view.SummaryOf(*inputs[0].entry, inputs[0].slot) : nullptr;
  return node.Has(Effect::kRunningStatistics) ||
         (node.Has(Effect::kDropout) && input != nullptr && view.SummaryOf(op)->zero > input->zero);
}

bool IsScored(const Entry& output, const StepView& view) {
  if (const Summary* first = view.SummaryOf(output);
      first != nullptr && first->count == 1 && view.At(output).shape().empty())
    return true;
  std::vector<const Entry*> results;
  for (const auto& [input, slot] : view.InputsOf(output)) results.push_back(input);
  const auto is_result = [&](const StepView::Input& input) { return std::ranges::count(results, input.entry) > 0; };
  for (const Entry& op : view.step().layout->ops().subspan(output.position + 1)) {
    if (op.node->Is(TensorRole::kBatch) || !IsSidePass(*op.graph)) break;
    const std::span<const StepView::Input> inputs = view.InputsOf(op);
    if (std::ranges::none_of(inputs, is_result) || op.node->outputs == 0) continue;
    const bool compares_labels = op.node->Has(Effect::kTestsForNan) && !std::ranges::all_of(inputs, is_result);
    if (op.node->Has(Effect::kLoss) || compares_labels) return true;
    results.push_back(&op);
  }
  return false;
}

}  // namespace

std::optional<Diagnosis> FindValidationInTrainingMode(const StepView& view) {
  const Entry* culprit = nullptr;  // In the call at hand.
  for (const Entry& op : view.step().layout->ops()) {
    const Node& node = *op.node;
    if (node.Is(TensorRole::kBatch)) culprit = nullptr;
    if (!IsSidePass(*op.graph)) continue;
    if (culprit == nullptr && ActsAsInTraining(op, view)) culprit = &op;
    if (culprit == nullptr || !node.Is(TensorRole::kModelOutput) || node.meaning.training != Flag::kYes ||
        node.outputs == 0 || !IsScored(op, view))
      continue;
    Diagnosis found = {Symptom::kWrongMode, view.At(op).place(),
                       fmt::format("It was validated in training mode, so {} {}.",
                                   culprit->node->scope.empty() ? culprit->node->name : culprit->node->scope,
                                   culprit->node->Has(Effect::kRunningStatistics)
                                       ? "used and kept the statistics of the validation data"
                                       : "changed values at random")};
    found.remedy = "Call model.eval() before each validation, and model.train() after it.";
    return found;
  }
  return std::nullopt;
}

}  // namespace steptape
