#include "replayer/analysis/diff/side.h"

#include <algorithm>
#include <map>

#include "core/text.h"

namespace steptape {

std::string Side::Scalars(const Entry& entry) const {
  const std::string all = ArgumentsOf(step, entry);
  const std::string_view scalars = Trim(std::string_view(all).substr(0, all.rfind(kGenerator)));
  return std::string(scalars.substr(0, scalars.size() - (scalars.ends_with(',') ? 1 : 0)));
}

std::vector<Tensor> Side::InputsOf(const Entry& entry) const {
  std::vector<Tensor> inputs;
  for (const Edge& edge : entry.node->inputs) {
    const Entry* producer = step.layout->Resolve(edge, entry);
    const uint32_t slot = step.layout->CallsAndSlot(edge.tensor).second;
    if (producer != nullptr && slot < producer->node->outputs) inputs.emplace_back(step, *producer, slot);
  }
  return inputs;
}

bool Side::Reads(const Entry& op, const Entry& input) const {
  return std::ranges::any_of(InputsOf(op), [&](const Tensor& read) { return &read.entry() == &input; });
}

const Entry* Side::ExtraOpBehind(const Entry& entry) const {
  std::map<uint32_t, const Entry*, std::greater<>> waiting = {{entry.position, &entry}};
  const Entry* earliest = nullptr;
  for (const auto& [position, next] : waiting) {  // It grows at its end.
    const std::vector<Tensor> inputs = InputsOf(*next);
    const auto is_result = [&, op = next](const Tensor& input) {
      return op->node->outputs > 0 && input.Equals(Tensor(step, *op, 0));
    };
    if (next != &entry && std::ranges::none_of(inputs, is_result)) earliest = next;
    for (const Tensor& input : inputs) {
      if (input.entry().position < position && IsExtraOp(input.entry()))
        waiting.emplace(input.entry().position, &input.entry());
    }
  }
  return earliest;
}

}  // namespace steptape
