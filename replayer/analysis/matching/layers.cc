#include "replayer/analysis/matching/layers.h"

#include <algorithm>
#include <unordered_map>

#include "core/magnitude.h"

namespace steptape {

void LayerList::Survey(const std::shared_ptr<const Step>& step) {
  if (step == step_) return;
  step_ = step;
  const auto coarsest = [&](const Entry& entry) {
    double epsilon = 0;
    for (uint32_t slot = 0; slot < entry.node->outputs; ++slot)
      epsilon = std::max(epsilon, EpsilonOf(Tensor(*step, entry, slot).row().dtype));
    return epsilon;
  };
  double epsilon = 0;
  for (const Entry& entry : step->layout->held()) {
    if (entry.node->kind == Kind::kParameter) epsilon = std::max(epsilon, coarsest(entry));
  }
  turns_.clear();
  epsilons_.clear();
  std::unordered_map<std::string_view, uint32_t, Hasher> calls;
  for (const Entry& entry : step->layout->all()) {
    turns_.push_back(calls[entry.node->name]++);
    epsilons_.push_back(epsilon = std::max(epsilon, coarsest(entry)));
    if (entry.node->Is(TensorRole::kModelOutput)) calls.clear();
  }
}

LayerList::Key LayerList::KeyFor(const OwnedTensor& call, size_t width) {
  Survey(call.step);
  const Tensor& tensor = call.tensor;
  return {tensor.node().name, tensor.slot(), turns_[tensor.entry().position], width};
}

size_t LayerList::IndexOf(const OwnedTensor& call, size_t width) {
  const auto [found, is_new] = indices_.try_emplace(KeyFor(call, width), layers_.size());
  if (is_new) {
    const Tensor& tensor = call.tensor;
    layers_.push_back({.place = tensor.place(),
                       .is_module = tensor.node().Has(Effect::kModule),
                       .is_result = tensor.node().Is(TensorRole::kModelOutput),
                       .epsilon = epsilons_[tensor.entry().position],
                       .values = RowSample(width)});
  }
  return found->second;
}

}  // namespace steptape
