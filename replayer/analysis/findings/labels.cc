#include "replayer/analysis/findings/labels.h"

#include <fmt/format.h>

#include "core/text.h"

namespace steptape {
namespace {

constexpr double kUsualIgnoreIndex = -100;

bool IsAll(const Tensor& tensor, double value) {
  const Summary* summary = tensor.summary();
  return summary != nullptr && !IsFloating(tensor.row().dtype) && summary->min == value && summary->max == value;
}

// The first tensor on their way that had nothing else in it.
Tensor Uncopied(Tensor labels, const StepView& view) {
  for (std::span<const StepView::Input> from; (from = view.InputsOf(labels.entry())).size() == 1;) {
    const auto& [input, slot] = from[0];
    if (input->position >= labels.entry().position || slot >= input->node->outputs ||
        !IsAll(view.At(*input, slot), labels.summary()->max))
      break;
    labels = view.At(*input, slot);
  }
  return labels;
}

}  // namespace

std::optional<Tensor> IgnoredLabelsOf(const Entry& loss, const StepView& view) {
  constexpr std::string_view kKey = "ignore_index=";
  if (!loss.node->Has(Effect::kClassLoss)) return std::nullopt;
  const std::string arguments = ArgumentsOf(view.step(), loss);
  const size_t at = arguments.find(kKey);
  const std::optional<double> stated =
      at == std::string::npos ? std::nullopt
                              : ParseNumber(Split(std::string_view(arguments).substr(at + kKey.size()), ",")[0]);
  for (const auto& [input, slot] : view.InputsOf(loss)) {
    if (slot < input->node->outputs && IsAll(view.At(*input, slot), stated.value_or(kUsualIgnoreIndex)))
      return Uncopied(view.At(*input, slot), view);
  }
  return std::nullopt;
}

std::optional<Tensor> IgnoredLabelsIn(const StepView& view) {
  std::optional<Tensor> first;
  for (const Entry& op : view.step().layout->ops()) {
    if (!op.node->Has(Effect::kClassLoss) || !IsInForwardPass(op)) continue;
    const std::optional<Tensor> labels = IgnoredLabelsOf(op, view);
    if (!labels) {
      first.reset();
      break;
    }
    if (!first) first = labels;
  }
  for (const Entry* input : view.batch()) {
    if (IsAll(view.At(*input), kUsualIgnoreIndex) && (first || !view.has_ops())) return view.At(*input);
  }
  return first;
}

std::string DescribeIgnored(const Tensor& labels) {
  return fmt::format("Every label in {} is {:g}, the ignore_index.", labels.name(), labels.summary()->max);
}

}  // namespace steptape
