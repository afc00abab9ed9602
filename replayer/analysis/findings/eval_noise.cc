#include "replayer/analysis/findings/eval_noise.h"

#include <algorithm>
#include <cmath>

namespace steptape {
namespace {

// It holds zeros and one other number.
bool IsDropMask(const Summary& s) {
  const double kept = static_cast<double>(s.count - s.zero) / static_cast<double>(s.count);
  return s.count > 1 && s.negative == 0 && s.zero > 0 && std::abs(s.abs_mean - kept * s.max) <= 1e-4 * s.abs_mean;
}

}  // namespace

bool Regularises(const Entry& draw, const StepView& view, const Entry* of) {
  constexpr size_t kMostOpsToItsUse = 64;
  const Summary* drawn = view.SummaryOf(draw);
  if (drawn == nullptr || drawn->count < 2) return false;
  const auto reads_it = [&](const Entry& op) {
    return of == nullptr ||
           std::ranges::find_first_of(view.InputsOf(op), view.InputsOf(*of), {}, &StepView::Input::entry,
                                      &StepView::Input::entry) != view.InputsOf(op).end();
  };
  if (draw.node->Has(Effect::kDropout)) return reads_it(draw);
  const auto is_computed = [](const StepView::Input& input) {
    return input.entry->node->kind == Kind::kOutput && !input.entry->node->Has(Effect::kFill);
  };
  // A fused attention kernel draws its mask inside.
  if (std::ranges::any_of(view.InputsOf(draw), is_computed)) {
    const std::string arguments = ArgumentsOf(view.step(), draw);
    return arguments.find("dropout_p=0.") != std::string::npos;
  }
  // Exploration adds noise to an action.
  const bool may_explore = IsSidePass(*draw.graph) && *draw.graph != kEvaluationPass;
  std::vector<const Entry*> noise = {&draw};
  const auto is_noise = [&](const StepView::Input& input) { return std::ranges::count(noise, input.entry) > 0; };
  const std::span<const Entry> later = view.step().layout->ops().subspan(draw.position + 1);
  for (const Entry& op : later.first(std::min(later.size(), kMostOpsToItsUse))) {
    const std::span<const StepView::Input> inputs = view.InputsOf(op);
    const auto used = std::ranges::find_if(inputs, is_noise);
    if (used == inputs.end() || op.node->outputs == 0 || op.node->Has(Effect::kModule)) continue;
    const Summary* value = view.SummaryOf(*used->entry, used->slot);
    // The logarithm makes Gumbel noise, for sampling.
    if (value == nullptr || (op.node->Has(Effect::kLimitedDomain) && !op.node->Has(Effect::kDivide))) return false;
    if (std::ranges::all_of(inputs, is_noise)) {
      noise.push_back(&op);
      continue;
    }
    if (op.node->Has(Effect::kMultiply)) return IsDropMask(*value) && reads_it(op);
    return op.node->Has(Effect::kAdd) && value->negative > 0 && !may_explore && of == nullptr;
  }
  return false;
}

}  // namespace steptape
