#pragma once

#include "replayer/analysis/findings/step_view.h"

namespace steptape {

// Whether a random op regularises: it is a dropout, or its result masks an activation or is added to one. Sampling
// does neither, since it draws indices, or noise that the model then scales by what it has computed.
// With `of`, only a mask on what that module returned counts.
bool Regularises(const Entry& draw, const StepView& view, const Entry* of = nullptr);

}  // namespace steptape
