#pragma once

#include "replayer/analysis/findings/step_view.h"
#include "replayer/analysis/why/why.h"

// The three walks that `why` has, and what they share.
namespace steptape {

// Each starts at `start`, which belongs to `step`.
Explanation WalkNonFinite(Trace& trace, std::shared_ptr<const Step> step, const Tensor& start);
// Its chain is empty unless `start` is at least `least_growth` times as large as in the step before.
Explanation WalkSurge(Trace& trace, std::shared_ptr<const Step> step, const Tensor& start, double least_growth);
// For a loss that rose in step `first`, and was out of bounds in `last`. Its chain is empty without calm steps before.
Explanation WalkSpike(Trace& trace, int64_t first, int64_t last);
// Where a walk on this trace has ended at a collective's result, it goes on at the rank that sent the value.
Explanation CrossCollectives(const Trace& start, Explanation found);

inline bool IsBad(const Tensor& tensor) { return tensor.summary() != nullptr && !tensor.summary()->all_finite(); }
// Adds a link, in place of the last one if that was a mere copy of it.
void AddLink(const Tensor& tensor, const Tensor* last, Link link, Explanation& explanation);
// For an origin that entered its step from outside: says so, and sets `outside`.
std::string BlameTheInput(Explanation& explanation);
// Says what the op at the origin read, and sets `forward`. `before` has the state that its step began with, or is null.
std::string DescribeOperands(const Tensor& origin, const StepView& view, const Step* before, Explanation& explanation);

}  // namespace steptape
