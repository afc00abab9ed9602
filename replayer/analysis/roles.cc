#include "replayer/analysis/roles.h"

#include <algorithm>

#include "core/text.h"

namespace steptape {

bool IsReceived(const Tensor& tensor) {
  if (const CollectiveOp* op = CollectiveOf(tensor.step(), tensor.entry())) return op->completed;
  return tensor.node().kind == Kind::kGradient && tensor.placement() != nullptr &&
         tensor.placement()->ranks().size() > 1;
}

bool IsUpdate(const Entry& entry) {
  const Node& node = *entry.node;
  return node.phase == Phase::kOptimizer && node.outputs == 0 && node.inputs.empty() &&
         !node.type.starts_with("aten::") && !node.type.starts_with("c10d::");
}

const Entry* UpdateOf(const Step& step) {
  const auto ops = step.layout->ops();
  const auto update = std::find_if(ops.rbegin(), ops.rend(), IsUpdate);
  return update == ops.rend() ? nullptr : &*update;
}

std::optional<Tensor> GradientFor(const Tensor& held, uint32_t before) {
  const std::string& name = held.node().name;
  const auto calls = held.step().layout->Calls(name.substr(0, name.rfind(".opt.")) + ".grad");
  const auto last = std::find_if(calls.rbegin(), calls.rend(), [&](const Entry* call) {
    return call->position < before && !IsHeld(call->node->kind) && call->node->outputs > 0;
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
