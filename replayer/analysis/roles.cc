#include "replayer/analysis/roles.h"

#include <algorithm>

#include "core/text.h"

namespace steptape {

bool IsReceived(const Tensor& tensor) {
  if (const CollectiveOp* op = CollectiveOf(tensor.step(), tensor.entry())) return op->completed;
  return tensor.node().kind == Kind::kGradient && tensor.placement() != nullptr &&
         tensor.placement()->ranks().size() > 1;
}

const Entry* UpdateOf(const Step& step) {
  const auto ops = step.layout->ops();
  const auto update = std::find_if(ops.rbegin(), ops.rend(), IsUpdate);
  return update == ops.rend() ? nullptr : &*update;
}

bool Trains(const Step& step) {
  return std::ranges::any_of(step.layout->ops(), [](const Entry& entry) {
    return entry.node->Has(Effect::kUpdate) || entry.node->kind == Kind::kGradient;
  });
}

std::optional<Tensor> GradientFor(const Tensor& held, uint32_t before) {
  const Node& node = held.node();
  const auto calls = held.step().layout->OwnedBy(node.owner.empty() ? node.name : node.owner);
  const auto last = std::find_if(calls.rbegin(), calls.rend(), [&](const Entry* call) {
    return call->position < before && call->node->kind == Kind::kGradient && call->node->outputs > 0;
  });
  return last == calls.rend() ? std::nullopt : std::optional(Tensor(held.step(), **last, 0));
}

const Entry* UpdateOf(const Tensor& held, uint32_t before) {
  const std::optional<Tensor> gradient = GradientFor(held, before);
  const auto ops = held.step().layout->ops();
  const auto between = ops.first(std::min<size_t>(before, ops.size()));
  const auto update =
      gradient ? std::ranges::find_if(between.subspan(gradient->entry().position), IsUpdate) : between.end();
  return update == between.end() ? nullptr : &*update;
}

}  // namespace steptape
