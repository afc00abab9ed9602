#pragma once

#include "replayer/analysis/findings/step_view.h"
#include "replayer/analysis/why/why.h"

// Names the rows of a batch, and the tokens in them, that carry a spike or a NaN. Each function sets `samples` and
// `tokens` and adds a sentence, or else says how to get the values.
namespace steptape {

// `usual_share` is the usual loss over this step's. `moved_input` is null unless an input has an unusual size.
void FindSamplesOfSpike(const StepView& view, double usual_share, const Tensor* moved_input, Explanation& found);
// For the chain of a NaN or Inf, whose origin is on this trace's rank.
void FindSamplesOfNonFinite(Trace& trace, Explanation& found);

// The first argument of the model's call that gave the largest loss, or null.
const Entry* BatchOfWorstLoss(const StepView& view);

}  // namespace steptape
