#pragma once

#include <optional>
#include <string_view>

#include "judge/op_kinds.h"
#include "replayer/trace/step.h"

// The part that a node or a tensor plays in training.
namespace steptape {

// Whether other ranks have had a hand in it: it is the result of a collective, or a gradient that they share.
bool IsReceived(const Tensor& tensor);
// Whether the entry stands for an optimizer's step.
inline bool IsUpdate(const Entry& entry) { return entry.node->Has(Effect::kUpdate); }
// The last of those, or null.
const Entry* UpdateOf(const Step& step);
// Whether the step has a gradient or an update.
bool Trains(const Step& step);
// The gradient of a parameter, or of optimizer state's parameter, as it was last recorded before a position.
std::optional<Tensor> GradientFor(const Tensor& held, uint32_t before);
// The first update after that gradient, if it too lies before the position.
const Entry* UpdateOf(const Tensor& held, uint32_t before);

}  // namespace steptape
