#pragma once

#include <string_view>

#include "schema/model.h"

// What the judge needs to know about a node, as far as its type, kind and name say it.
namespace steptape {

inline bool IsForward(const Node& node) { return node.phase == Phase::kForward || node.phase == Phase::kRecompute; }
// Whether a held tensor is a parameter or its optimizer's state, and no buffer.
inline bool IsTrained(const Node& held) { return held.kind == Kind::kParameter || held.phase == Phase::kOptimizer; }
// Whether a number that is logged under this name is a loss of some kind.
bool NamesALoss(std::string_view name);

// One of PyTorch's own ops. Nothing happens inside it that the trace leaves out.
inline bool IsPrimitive(const Node& node) { return node.type.starts_with("aten::"); }
// A module's output. It is recorded under the module's path, or for a model without a path under its class.
bool IsModuleOutput(const Node& node);
// Like nll_loss_forward.
bool ComputesALoss(const Node& node);
// The op does no arithmetic, so a new NaN or Inf in its result is a constant that the code asked for.
bool OnlyFills(const Node& node);
// The op only copies, casts, selects or rearranges numbers.
bool OnlyPassesOn(const Node& node);
// Like nansum. Whoever calls it expects NaN.
bool IgnoresNan(const Node& node);
// Like isnan. isfinite runs `eq` and `ne`.
bool TestsForNan(const Node& node);
bool Divides(const Node& node);
// A division, or a statistic such as the mean, which divides by a count.
bool TakesARatio(const Node& node);
// The op works element by element, and gives NaN for some finite arguments, as log does.
bool HasLimitedDomain(const Node& node);

}  // namespace steptape
