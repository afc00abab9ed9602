#include "replayer/analysis/findings/graph_cut.h"

#include <fmt/format.h>

#include <algorithm>
#include <ranges>
#include <unordered_map>

#include "replayer/analysis/findings/finder.h"
#include "replayer/trace/source_phrase.h"

namespace steptape {
namespace {

// Such as that of reentrant checkpointing.
bool IsCustomFunction(const Node& node) {
  return node.kind == Kind::kOutput && node.outputs == 0 &&
         !node.meaning.effects.HasAny({Effect::kPrimitive, Effect::kModule, Effect::kCollective});
}

std::string OpAndLine(const Entry& op) { return op.node->name + ShortSource(" at ", op.node->source); }

}  // namespace

ForwardFlow::ForwardFlow(const StepView& view)
    : view_(view),
      ops_(view.step().layout->ops()),
      reaches_(view.step().layout->all().size()),
      differentiated_(reaches_),
      originals_(ops_.size()) {
  FindOriginals();
  MarkDifferentiated();
  if (!view.has_ops()) MarkModulesBeforeOrphans();
  MarkSources();
}

void ForwardFlow::MarkDifferentiated() {
  for (const Entry& op : ops_) {
    // If nothing got a gradient, the graph was cut at the loss, and all that ran counts.
    if (view_.trained().empty() && IsInForwardPass(op)) reaches_[op.position] = true;
    const Entry* forward =
        op.node->phase == Phase::kBackward ? view_.step().layout->Resolve(op.node->forward, op) : nullptr;
    if (forward != nullptr) reaches_[forward->position] = differentiated_[forward->position] = true;
  }
  for (const Entry* term : view_.graph().differentiated()) reaches_[WholeLoss(view_.graph(), *term).position] = true;
}

// At level "modules" the edges come from autograd's graph, so a cut takes them away. What shows is a trained layer
// whose input comes from nowhere. The layers that ran just before it, without a gradient, are taken to have fed it.
void ForwardFlow::MarkModulesBeforeOrphans() {
  bool follows_cut = false;
  for (const Entry& op : ops_ | std::views::reverse) {
    if (!IsInForwardPass(op)) continue;
    const auto has = [&](bool held) {
      return std::ranges::any_of(view_.InputsOf(op),
                                 [&](const auto& input) { return IsHeld(input.entry->node->kind) == held; });
    };
    if (differentiated_[op.position] || op.node->kind == Kind::kInput) {
      follows_cut = differentiated_[op.position] && !has(/*held=*/false);
    } else if (follows_cut && has(/*held=*/true)) {
      reaches_[op.position] = true;
    }
  }
}

void ForwardFlow::MarkSources() {
  for (const Entry& op : ops_ | std::views::reverse) {
    if (!reaches_[op.position] || !IsInForwardPass(op)) continue;
    // A compiled graph or kernel reads all its parameters, whichever of its results the loss uses.
    const bool is_opaque = op.node->Has(Effect::kCompiled) && !view_.trained().empty();
    for (const auto& [input, slot] : view_.InputsOf(op)) {
      if (!is_opaque || !IsHeld(input->node->kind)) reaches_[input->position] = true;
    }
    if (const Entry* original = originals_[op.position]) reaches_[original->position] = true;
  }
}

void ForwardFlow::FindOriginals() {
  std::unordered_map<uint64_t, const Entry*> results;  // By fingerprint.
  for (const Entry& op : ops_) {
    const Summary* value = IsInForwardPass(op) ? view_.SummaryOf(op) : nullptr;
    if (value == nullptr || !IsFloating(view_.At(op).row().dtype) || value->abs_mean == 0 || value->abs_mean == 1)
      continue;
    if (op.node->kind == Kind::kOutput) results[value->fingerprint] = &op;
    const auto original = op.node->Is(TensorRole::kOperand) ? results.find(value->fingerprint) : results.end();
    if (original != results.end()) originals_[op.position] = original->second;
  }
}

ForwardFlow::Cut ForwardFlow::DescribeNoGrad(const Entry& op) const {
  for (const Entry& earlier : ops_.first(op.position) | std::views::reverse) {
    if (IsCustomFunction(*earlier.node)) {
      return {&earlier,
              fmt::format("The graph is cut at {}. The parameter is used inside that function, which runs without "
                          "autograd, and the backward pass never came to it.",
                          OpAndLine(earlier)),
              "If that is checkpointing, pass use_reentrant=False, or make one of its inputs require a gradient."};
    }
    if (earlier.node->Has(Effect::kPrimitive) && !earlier.node->Has(Effect::kNoGrad)) break;
  }
  return {&op, fmt::format("The graph is cut at {}, which ran with autograd switched off, as under torch.no_grad().",
                           OpAndLine(op))};
}

ForwardFlow::Cut ForwardFlow::FindCut(const Entry& parameter) const {
  std::vector<bool> depends(reaches_.size());
  depends[parameter.position] = true;
  Cut cut = {nullptr, ""};
  const Entry* last = nullptr;
  for (const Entry& op : ops_) {
    const Node& node = *op.node;
    const Entry* original = reaches_[op.position] ? originals_[op.position] : nullptr;
    if (original != nullptr && depends[original->position] && cut.op != nullptr) return cut;
    if (original != nullptr && depends[original->position])
      return {&op, fmt::format("The graph is cut after {}, whose result was copied into a new tensor, as through NumPy "
                               "or torch.tensor().",
                               OpAndLine(*original))};
    if (!IsInForwardPass(op) ||
        std::ranges::none_of(view_.InputsOf(op), [&](const auto& input) { return depends[input.entry->position]; }))
      continue;
    if (node.Has(Effect::kDetach))
      cut = {&op, fmt::format("The graph is cut by detach(){}.", ShortSource(" at ", node.source))};
    if (view_.trained().empty() && !cut.op && node.outputs == 0 && node.Has(Effect::kPrimitive) &&
        !node.Has(Effect::kView))
      cut = {&op, fmt::format("The graph is cut where a tensor becomes a Python number{}.",
                              ShortSource(", at ", node.source))};
    if (!reaches_[op.position] || node.outputs == 0) continue;
    if (differentiated_[op.position]) break;
    depends[op.position] = true;
    last = &op;
    if (cut.op != nullptr) continue;
    if (node.Has(Effect::kNoGrad)) return DescribeNoGrad(op);
    const DType dtype = view_.At(op).row().dtype;
    if (node.outputs == 1 && dtype != DType::kUnknown && !IsFloating(dtype) && !view_.trained().empty())
      return {&op, fmt::format("The graph is cut at {}, whose {} result has no gradient.", OpAndLine(op), Name(dtype))};
  }
  if (cut.op == nullptr && last != nullptr)
    cut.sentence = fmt::format("The backward pass did not come back as far as {}.", OpAndLine(*last));
  return cut;
}

}  // namespace steptape
