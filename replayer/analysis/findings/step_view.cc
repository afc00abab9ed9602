#include "replayer/analysis/findings/step_view.h"

#include <algorithm>
#include <cfloat>

#include "core/text.h"

namespace steptape {
namespace {

// 0 if it is not the training loss. Of several names, such as "loss" and "aux_loss", the highest is the total.
int LikenessToLoss(std::string_view logged_name) {
  const std::string name = Lowercase(logged_name);
  if (name == "loss") return 3;
  const auto has = [&](std::string_view part) { return name.find(part) != std::string::npos; };
  if (!name.ends_with("loss") || has("val") || has("test")) return 0;
  return has("train") || has("total") ? 2 : 1;
}

}  // namespace

void StepView::Show(std::shared_ptr<const Step> step) {
  new_layout_ = step_ == nullptr || step_->layout != step->layout;
  step_ = std::move(step);
  if (new_layout_) StudyLayout();
}

void StepView::StudyLayout() {
  const Layout& layout = *step_->layout;
  inputs_.assign(layout.entries().size(), {});
  trained_.clear();
  logged_losses_.clear();
  differentiated_.clear();
  int best_likeness = 0;
  bool backward_began = false;
  for (const Entry& entry : layout.ops()) {
    const Node& node = *entry.node;
    for (const Edge& edge : node.inputs) {
      if (const Entry* producer = layout.Resolve(edge, entry)) {
        inputs_[entry.position].push_back({producer, layout.CallsAndSlot(edge.tensor).second});
      }
    }
    if (node.kind == Kind::kGradient && layout.Calls(node.name).back() == &entry) {
      const auto parameter = layout.Calls(std::string_view(node.name).substr(0, node.name.rfind(".grad")));
      trained_.push_back({parameter.empty() ? nullptr : parameter.back(), &entry});
    } else if (node.kind == Kind::kLogged && LikenessToLoss(node.name) > best_likeness) {
      best_likeness = LikenessToLoss(node.name);
      logged_losses_.assign(layout.Calls(node.name).begin(), layout.Calls(node.name).end());
    } else if (node.kind == Kind::kOutput && node.phase == Phase::kBackward && !std::exchange(backward_began, true)) {
      if (const Entry* root = layout.Resolve(node.forward, entry)) differentiated_.push_back(root);
    } else if (node.phase == Phase::kForward) {
      backward_began = false;
    }
  }
}

std::optional<StepView::Loss> StepView::loss() const {
  const bool logged = !logged_losses_.empty();
  const Entry* largest = nullptr;
  double sum = 0, count = 0;
  for (const Entry* entry : logged ? logged_losses_ : differentiated_) {
    const Summary* summary = SummaryOf(*entry);
    if (summary == nullptr || summary->count != 1) continue;
    if (largest == nullptr || summary->max > SummaryOf(*largest)->max) largest = entry;
    sum += summary->max;
    ++count;
  }
  if (largest == nullptr) return std::nullopt;
  return Loss{largest, sum / count / (logged ? 1 : loss_scale().value_or(1))};
}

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

double LimitOf(DType dtype) {
  switch (NumberType(dtype)) {
    case DType::kFloat16:
      return 65504;
    case DType::kBFloat16:
      return 0x1.FEp127;
    case DType::kFloat32:
      return FLT_MAX;
    case DType::kFloat64:
      return DBL_MAX;
    default:
      return 0;  // That goes for fp8 too, whose tensors are scaled to fill its range.
  }
}

}  // namespace steptape
