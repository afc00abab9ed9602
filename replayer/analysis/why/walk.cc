#include "replayer/analysis/why/walk.h"

#include <fmt/format.h>

#include <algorithm>

#include "core/magnitude.h"
#include "core/text.h"
#include "judge/op_kinds.h"
#include "replayer/analysis/roles.h"
#include "replayer/trace/source_phrase.h"

namespace steptape {
namespace {

constexpr size_t kMostOperandsDescribed = 3;

std::string Holdings(const Summary& s) {
  if (s.count == 1 && s.all_finite()) return fmt::format("was {:.6g}", s.max);
  if (s.count > 0 && IsAllZero(s)) return "was all zeros";
  std::vector<std::string> held;
  if (!s.all_finite()) held.push_back(DescribeNonFinite(s));
  if (s.zero > 0) held.push_back(Counted(s.zero, "zero"));
  if (s.negative > 0) held.push_back(Counted(s.negative, "negative number"));
  const std::string range = s.finite() > 0 ? fmt::format("ran from {:.6g} to {:.6g}", s.min, s.max) : "";
  return held.empty() ? range : "held " + Join(held, " and ") + (range.empty() ? "" : ", and " + range);
}

// Like "x held 3 zeros, and ran from 0 to 4".
std::vector<std::string> DescribeInputs(const Entry& op, const StepView& view, const Step* before) {
  std::vector<std::string> described;
  for (const StepView::Input& input : view.InputsOf(op)) {
    if (input.slot >= input.entry->node->outputs || described.size() == kMostOperandsDescribed) continue;
    std::optional<Tensor> tensor = view.At(*input.entry, input.slot);
    if (IsHeld(input.entry->node->kind)) tensor = before != nullptr ? SameTensorIn(*before, *tensor) : std::nullopt;
    if (tensor && tensor->summary() != nullptr && tensor->summary()->count > 0) {
      described.push_back(tensor->name() + " " + Holdings(*tensor->summary()));
    }
  }
  return described;
}

}  // namespace

void AddLink(const Tensor& tensor, const Tensor* last, Link link, Explanation& explanation) {
  link.kind = tensor.node().kind;
  link.is_copy = tensor.node().Has(Effect::kCopy);
  explanation.received = IsReceived(tensor);
  const bool copied = last != nullptr && last->node().kind == Kind::kOutput && explanation.chain.size() > 1 &&
                      CollectiveOf(last->step(), last->entry()) == nullptr &&
                      ((last->node().Has(Effect::kCopy) && !last->node().Is(TensorRole::kLaterWrite)) ||
                       // A module's output is that of its last op, as NaNs of other ops may be too.
                       (!IsPrimitive(last->node()) && IsPrimitive(tensor.node()) &&
                        last->row().summary.fingerprint == tensor.row().summary.fingerprint));
  if (copied) {
    link.inferred |= explanation.chain.back().inferred;
    explanation.chain.pop_back();
  }
  explanation.chain.push_back(std::move(link));
}

std::string BlameTheInput(Explanation& explanation) {
  explanation.outside = Explanation::Outside::kInput;
  return "No recorded op wrote it, so the cause lies outside the trace: in the batch, or in code that ran without an "
         "op.";
}

std::string DescribeOperands(const Tensor& origin, const StepView& view, const Step* before, Explanation& explanation) {
  std::vector<std::string> sentences;
  const Entry* forward = view.step().layout->Resolve(origin.node().forward, origin.entry());
  if (forward != nullptr) {
    explanation.forward = view.At(*forward).place();
    const std::vector<std::string> inputs = DescribeInputs(*forward, view, before);
    const Node& node = *forward->node;
    sentences.push_back(fmt::format("It is part of the backward of {}{}{}{}.",
                                    node.type.empty() || !node.lines.fused.empty() ? node.name : node.type,
                                    ShortSource(" at ", node.source), inputs.empty() ? "" : ", whose input ",
                                    Join(inputs, "; ")));
  }
  const std::vector<std::string> inputs = DescribeInputs(origin.entry(), view, before);
  if (!inputs.empty())
    sentences.push_back(fmt::format("Its {}input {}.", forward != nullptr ? "own " : "", Join(inputs, "; ")));
  if (const std::string arguments = ArgumentsOf(view.step(), origin.entry());
      !arguments.empty() && origin.node().lines.fused.empty()) {
    sentences.push_back(fmt::format("It was given {}.", arguments));
  }
  return Join(sentences, " ");
}

}  // namespace steptape
