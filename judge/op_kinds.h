#pragma once

#include "schema/model.h"

// The questions that the judge asks about a node's meaning.
namespace steptape {

inline bool IsForward(const Node& node) { return node.phase == Phase::kForward || node.phase == Phase::kRecompute; }

// Whether a held tensor is a parameter or its optimizer's state, and no buffer.
inline bool IsTrained(const Node& held) { return held.kind == Kind::kParameter || held.phase == Phase::kOptimizer; }

inline bool IsPrimitive(const Node& node) { return node.Has(Effect::kPrimitive); }

// The op only copies, casts, selects or rearranges numbers.
inline bool OnlyPassesOn(const Node& node) {
  if (node.Has(Effect::kCompiled)) return node.Has(Effect::kCopy);
  return node.meaning.effects.HasAny({Effect::kFill, Effect::kModule, Effect::kCopy, Effect::kSelect});
}

inline bool TakesARatio(const Node& node) { return node.meaning.effects.HasAny({Effect::kDivide, Effect::kAverage}); }

}  // namespace steptape
